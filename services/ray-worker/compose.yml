services:
  ray-worker:
    extends: {file: ../shared.yml, service: ray-node}
    command: python /opt/trouper/container/node.py worker ray-head:6379
    environment:
      NODE_CPUS: ${WORKER_CPUS:-2}
    mem_limit: ${WORKER_MEMORY:-8g}
    shm_size: ${WORKER_SHM:-2g}
    stop_grace_period: 35s # in which it hands its shards over
    deploy:
      replicas: ${WORKERS:-2}
    depends_on:
      ray-head: {condition: service_healthy}
