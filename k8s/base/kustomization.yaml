apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: trouper
labels:
  - pairs: {app.kubernetes.io/part-of: trouper}
    includeTemplates: true
resources:
  - namespace.yaml
  - network-policies.yaml
  - make-secrets.yaml
  - redis.yaml
  - ray-head.yaml
  - ray-worker.yaml
  - api.yaml
  - prometheus.yaml
  - grafana.yaml
  - ../../deploy/monitoring
patches:
  - path: restricted.yaml
    target: {kind: (Deployment|Job)}
