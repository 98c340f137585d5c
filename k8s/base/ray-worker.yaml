# It has no `replicas`, so that `kubectl apply` leaves what `kubectl scale` has set.
apiVersion: apps/v1
kind: Deployment
metadata: {name: ray-worker}
spec:
  strategy: {type: Recreate} # Old and new versions must not share a cluster, and there may be no room for both.
  selector: {matchLabels: {app: ray-worker}}
  template:
    metadata: {labels: {app: ray-worker}}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsUser: 10001, runAsGroup: 10001}
      terminationGracePeriodSeconds: 35 # in which it hands its shards over
      containers:
        - name: ray-worker
          image: trouper:local
          command: [python, /opt/trouper/container/node.py, worker, "ray-head:6379"]
          env: [{name: RAY_AUTH_TOKEN_FILE, value: /secrets/ray/token}]
          ports: [{name: raylet, containerPort: 6380}]
          # It is ready while it is in the cluster. It joins again by itself, so liveness is only a last resort.
          readinessProbe: {tcpSocket: {port: raylet}, periodSeconds: 3, timeoutSeconds: 10}
          livenessProbe: {tcpSocket: {port: raylet}, periodSeconds: 60, timeoutSeconds: 10, failureThreshold: 10}
          resources: # Ray is offered the limits.
            requests: {cpu: "4", memory: 8Gi}
            limits: {cpu: "4", memory: 8Gi}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            - {name: secrets, mountPath: /secrets, readOnly: true}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
        - {name: secrets, secret: {secretName: trouper-secrets, items: [{key: ray-token, path: ray/token}]}}
