apiVersion: 1
providers:
  - name: Trouper
    folder: Trouper
    type: file
    options: {path: /etc/grafana/dashboards}
