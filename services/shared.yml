# What the services extend.
services:
  confined:
    restart: unless-stopped
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    logging: {driver: json-file, options: {max-size: 20m, max-file: "3"}}

  monitoring:
    extends: confined
    # Docker passes its client's proxy to every container. These talk only to their neighbours, and to themselves.
    environment: {http_proxy: "", HTTP_PROXY: ""}

  trouper:
    extends: confined
    image: ${TROUPER_IMAGE:-trouper:local}
    pull_policy: never # The secrets service builds it.

  ray-node:
    extends: trouper
    environment:
      RAY_AUTH_TOKEN_FILE: /secrets/ray/token
    volumes: ["ray-secrets:/secrets/ray:ro"]
    tmpfs: ["/tmp:exec,mode=1777"]
    shm_size: 256m
    healthcheck:
      test: [CMD, bash, -c, "</dev/tcp/$$HOSTNAME/6380"]
      interval: 5s
      timeout: 10s
      retries: 12
      start_period: 60s
