# docker compose -f docker-compose.yml -f deploy/compose.gpu.yml up
# One worker has all of the machine's GPUs, since two would each count them as its own.
x-image: &image
  image: ${TROUPER_IMAGE:-trouper:local-cuda}

services:
  secrets:
    <<: *image
    build:
      args: {TORCH: cuda}
  api: *image
  ray-head: *image
  ray-worker:
    <<: *image
    environment:
      NODE_CPUS: ${WORKER_CPUS:-}
    mem_limit: ${WORKER_MEMORY:-32g}
    shm_size: ${WORKER_SHM:-8g}
    deploy:
      replicas: 1
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
