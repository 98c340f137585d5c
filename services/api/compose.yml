services:
  api:
    extends: {file: ../shared.yml, service: ray-node}
    command: >-
      python /opt/trouper/container/node.py driver ray-head:6379
      trouper serve --listen 0.0.0.0:50051 --metrics 0.0.0.0:9464 --ray ray-head:6379 --data /data ${SERVE_FLAGS:-}
    hostname: api # so that it knows the jobs of the container before it for its own
    environment:
      TROUPER_TOKEN_FILE: /secrets/api/token
      TROUPER_REDIS_FILE: /secrets/redis/url
      WANDB_API_KEY:
    ports: ["127.0.0.1:${TROUPER_PORT:-50051}:50051"]
    volumes: ["runs:/data", "api-secrets:/secrets/api:ro", "redis-secrets:/secrets/redis:ro"]
    networks:
      default: {aliases: [api-replicas]}
      store:
    shm_size: 1g
    stop_grace_period: 90s # in which running jobs save
    depends_on:
      redis: {condition: service_healthy}
      ray-head: {condition: service_healthy}
      ray-worker: {condition: service_started} # so that they outlast it on the way down
    healthcheck:
      test: [CMD, python, /opt/trouper/container/healthy.py]

volumes:
  runs:
