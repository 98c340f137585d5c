apiVersion: apps/v1
kind: Deployment
metadata: {name: redis}
spec:
  strategy: {type: Recreate} # Two must never write one log.
  selector: {matchLabels: {app: redis}}
  template:
    metadata: {labels: {app: redis}}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsUser: 999, runAsGroup: 999, fsGroup: 999}
      containers:
        - name: redis
          image: redis:7
          # A pod that is deleted is replaced before it has ended, so the lock makes the new one wait.
          command: [flock, --no-fork, /data/lock, redis-server, /secrets/redis/auth.conf]
          # maxmemory is half of the limit below, since rewriting the log may take as much again.
          args:
            [--dir, /data, --appendonly, "yes", --appendfsync, always, --maxmemory, 1gb, --maxmemory-policy, noeviction]
          ports: [{name: redis, containerPort: 6379}]
          readinessProbe:
            exec:
              command: [sh, -c, "REDISCLI_AUTH=`cat /secrets/redis/password` redis-cli ping | grep -q PONG"]
            periodSeconds: 3
            timeoutSeconds: 10
          livenessProbe: {tcpSocket: {port: redis}, periodSeconds: 20, timeoutSeconds: 10}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {cpu: "1", memory: 2Gi}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: secrets, mountPath: /secrets, readOnly: true}
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: redis}}
        - name: secrets
          secret:
            secretName: trouper-secrets
            items: [{key: redis-auth.conf, path: redis/auth.conf}, {key: redis-password, path: redis/password}]
---
apiVersion: v1
kind: Service
metadata: {name: redis}
spec:
  selector: {app: redis}
  ports: [{name: redis, port: 6379}]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: redis}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 5Gi}}
