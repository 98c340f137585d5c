services:
  prometheus:
    extends: {file: ../shared.yml, service: confined}
    image: prom/prometheus:v2.42.0
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    volumes:
      - prometheus-data:/prometheus
      - ../../deploy/monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../../deploy/monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      interval: 5s
      timeout: 10s
      retries: 12

volumes:
  prometheus-data:
