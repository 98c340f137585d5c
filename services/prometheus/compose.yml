services:
  prometheus:
    extends: {file: ../shared.yml, service: monitoring}
    build: {context: ../../deploy/monitoring, dockerfile: ../../services/prometheus/Dockerfile}
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    volumes: ["prometheus-data:/prometheus"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      interval: 5s
      timeout: 10s
      retries: 12

volumes:
  prometheus-data:
