# `docker compose up` starts a whole cluster. See docs/operations.md.
name: trouper

include:
  - services/secrets/compose.yml
  - services/redis/compose.yml
  - services/ray-head/compose.yml
  - services/ray-worker/compose.yml
  - services/api/compose.yml
  - services/prometheus/compose.yml
  - services/grafana/compose.yml
