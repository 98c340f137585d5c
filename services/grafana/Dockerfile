# Its files are copied in, since its user could not read those of a checkout that only its owner may.
FROM grafana/grafana:12.1.0
COPY --chown=472:0 dashboards/*.json /etc/grafana/dashboards/
COPY --chown=472:0 grafana/dashboards.yml /etc/grafana/provisioning/dashboards/trouper.yml
COPY --chown=472:0 grafana/datasource.yml /etc/grafana/provisioning/datasources/trouper.yml
