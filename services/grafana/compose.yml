services:
  grafana:
    extends: {file: ../shared.yml, service: monitoring}
    build: {context: ../../deploy/monitoring, dockerfile: ../../services/grafana/Dockerfile}
    env_file: ../../deploy/monitoring/grafana/settings.env
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    volumes: ["grafana-data:/var/lib/grafana", "grafana-secrets:/secrets/grafana:ro"]
    tmpfs: ["/tmp:mode=1777"]
    depends_on:
      secrets: {condition: service_completed_successfully}
      prometheus: {condition: service_started}
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      interval: 5s
      timeout: 10s
      retries: 12
      start_period: 60s

volumes:
  grafana-data:
