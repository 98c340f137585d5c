services:
  ray-head:
    extends: {file: ../shared.yml, service: ray-node}
    command: python /opt/trouper/container/node.py head
    depends_on:
      secrets: {condition: service_completed_successfully}
