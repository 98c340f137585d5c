services:
  redis:
    extends: {file: ../shared.yml, service: confined}
    image: redis:7
    user: "999:999"
    command: redis-server /secrets/redis/auth.conf --appendonly yes --appendfsync always --maxmemory-policy noeviction
    volumes: ["redis-data:/data", "redis-secrets:/secrets/redis:ro"]
    networks: [store]
    depends_on:
      secrets: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD-SHELL, "REDISCLI_AUTH=$$(cat /secrets/redis/password) redis-cli ping | grep -q PONG"]
      interval: 3s
      timeout: 10s
      retries: 20

volumes:
  redis-data:

networks:
  store: {internal: true}
