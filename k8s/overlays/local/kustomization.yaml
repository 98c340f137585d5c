# For kind, minikube or Docker Desktop: two workers, and requests that fit on a node with two CPUs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
replicas: [{name: ray-worker, count: 2}]
patches:
  - target: {kind: Deployment}
    patch: |
      - {op: replace, path: /spec/template/spec/containers/0/resources/requests, value: {cpu: 50m, memory: 256Mi}}
  - target: {kind: Deployment, name: ray-worker}
    patch: |
      - {op: replace, path: /spec/template/spec/containers/0/resources/limits, value: {cpu: "2", memory: 6Gi}}
  - target: {kind: Deployment, name: api}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/resources/requests/ephemeral-storage, value: 2Gi}
