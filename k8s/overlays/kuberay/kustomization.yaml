# With no Ray of its own, for an existing RayCluster. Set its head's address and its token's Secret in api.yaml.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base, network-policy.yaml]
patches:
  - path: api.yaml
  - patch: "{$patch: delete, apiVersion: apps/v1, kind: Deployment, metadata: {name: ray-head, namespace: trouper}}"
  - patch: "{$patch: delete, apiVersion: apps/v1, kind: Deployment, metadata: {name: ray-worker, namespace: trouper}}"
  - patch: "{$patch: delete, apiVersion: v1, kind: Service, metadata: {name: ray-head, namespace: trouper}}"
