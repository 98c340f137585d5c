# It keeps nothing: after its loss, the other nodes join the new one, and jobs resume from their checkpoints.
apiVersion: apps/v1
kind: Deployment
metadata: {name: ray-head}
spec:
  strategy: {type: Recreate}
  selector: {matchLabels: {app: ray-head}}
  template:
    metadata: {labels: {app: ray-head}}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsUser: 10001, runAsGroup: 10001}
      terminationGracePeriodSeconds: 15
      containers:
        - name: ray-head
          image: trouper:local
          command: [python, /opt/trouper/container/node.py, head]
          env: [{name: RAY_AUTH_TOKEN_FILE, value: /secrets/ray/token}]
          ports: [{name: gcs, containerPort: 6379}]
          startupProbe: {tcpSocket: {port: gcs}, periodSeconds: 2, failureThreshold: 150}
          readinessProbe: {tcpSocket: {port: gcs}, periodSeconds: 5, timeoutSeconds: 10}
          livenessProbe: {tcpSocket: {port: gcs}, periodSeconds: 20, timeoutSeconds: 10}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {cpu: "2", memory: 4Gi}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            - {name: secrets, mountPath: /secrets, readOnly: true}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 256Mi}}
        - {name: secrets, secret: {secretName: trouper-secrets, items: [{key: ray-token, path: ray/token}]}}
---
apiVersion: v1
kind: Service
metadata: {name: ray-head}
spec:
  selector: {app: ray-head}
  ports: [{name: gcs, port: 6379}]
