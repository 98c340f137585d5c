global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: trouper
    # A network alias under Compose, and a headless Service on Kubernetes.
    dns_sd_configs: [{names: [api-replicas], type: A, port: 9464, refresh_interval: 5s}]
