# Nothing reaches our pods but what the other policies allow. `kubectl port-forward` is not subject to them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: closed}
spec:
  podSelector: {matchLabels: {app.kubernetes.io/part-of: trouper}}
  policyTypes: [Ingress]
---
# Ray's nodes call one another on many ports.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: ray}
spec:
  podSelector: {matchExpressions: [{key: app, operator: In, values: [api, ray-head, ray-worker]}]}
  ingress:
    - from: [{podSelector: {matchExpressions: [{key: app, operator: In, values: [api, ray-head, ray-worker]}]}}]
---
# Any pod may call the API, which asks for the token.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: clients}
spec:
  podSelector: {matchLabels: {app: api}}
  ingress:
    - ports: [{port: 50051}]
---
# Workers, which run envs, have no way to the store.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: redis}
spec:
  podSelector: {matchLabels: {app: redis}}
  ingress:
    - from: [{podSelector: {matchLabels: {app: api}}}]
      ports: [{port: 6379}]
---
# Metrics have no token.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: metrics}
spec:
  podSelector: {matchLabels: {app: api}}
  ingress:
    - from: [{podSelector: {matchLabels: {app: prometheus}}}]
      ports: [{port: 9464}]
---
# Nor has Prometheus.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: prometheus}
spec:
  podSelector: {matchLabels: {app: prometheus}}
  ingress:
    - from: [{podSelector: {matchLabels: {app: grafana}}}]
      ports: [{port: 9090}]
