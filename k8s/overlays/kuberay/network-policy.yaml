apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: kuberay, namespace: trouper}
spec:
  podSelector: {matchLabels: {app: api}}
  ingress:
    - from: [{namespaceSelector: {}, podSelector: {matchLabels: {ray.io/cluster: raycluster}}}]
