apiVersion: apps/v1
kind: Deployment
metadata: {name: api, namespace: trouper}
spec:
  template:
    spec:
      containers:
        - name: api
          env:
            - {name: RAY_HEAD, value: "raycluster-head-svc.default:6379"}
            # It wins over RAY_AUTH_TOKEN_FILE.
            - {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: raycluster, key: auth_token}}}
