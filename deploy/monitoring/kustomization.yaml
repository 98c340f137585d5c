# Gives Kubernetes the files that Compose mounts.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: prometheus
    files: [prometheus.yml, alerts.yml]
  - name: grafana-settings
    envs: [grafana/settings.env]
  - name: grafana-provisioning
    files: [grafana/dashboards.yml, grafana/datasource.yml]
  - name: grafana-dashboards
    files: [dashboards/cluster.json, dashboards/job.json, dashboards/league.json, dashboards/replay.json]
