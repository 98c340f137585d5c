# Runs once at each start, and makes any secret that is missing.
services:
  secrets:
    extends: {file: ../shared.yml, service: trouper}
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    restart: "no"
    network_mode: none
    command: python /opt/trouper/container/make_secrets.py files /secrets
    volumes:
      - api-secrets:/secrets/api
      - grafana-secrets:/secrets/grafana
      - ray-secrets:/secrets/ray
      - redis-secrets:/secrets/redis

volumes:
  api-secrets:
  grafana-secrets:
  ray-secrets:
  redis-secrets:
