# Its files are copied in, since its user could not read those of a checkout that only its owner may.
FROM prom/prometheus:v2.42.0
COPY --chown=65534:65534 prometheus.yml alerts.yml /etc/prometheus/
