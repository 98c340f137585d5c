# The job service. Its runners live in this pod, so it is a node of Ray's too, with nothing to offer.
apiVersion: apps/v1
kind: Deployment
metadata: {name: api}
spec:
  strategy: {type: Recreate} # for a volume that only one node can mount
  selector: {matchLabels: {app: api}}
  template:
    metadata: {labels: {app: api}}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsUser: 10001, runAsGroup: 10001, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      terminationGracePeriodSeconds: 90 # in which running jobs save
      initContainers:
        - name: wait-for-redis
          image: trouper:local
          command: [bash, -c, "until timeout 2 bash -c '</dev/tcp/redis/6379' 2>/dev/null; do sleep 1; done"]
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          resources:
            requests: {cpu: 10m, memory: 16Mi}
            limits: {cpu: 500m, memory: 64Mi}
      containers:
        - name: api
          image: trouper:local
          command: [python, /opt/trouper/container/node.py, driver, $(RAY_HEAD), trouper, serve]
          args: [--listen=0.0.0.0:50051, --metrics=0.0.0.0:9464, --ray=$(RAY_HEAD), --data=/tmp/data, --runs=$(RUNS)]
          env:
            - {name: RAY_HEAD, value: "ray-head:6379"}
            - {name: RUNS, value: /runs}
            - {name: RAY_AUTH_TOKEN_FILE, value: /secrets/ray/token}
            - {name: TROUPER_TOKEN_FILE, value: /secrets/api/token}
            - {name: TROUPER_REDIS_FILE, value: /secrets/redis/url}
          envFrom: [{secretRef: {name: trouper-keys, optional: true}}] # yours, for W&B or object storage
          ports: [{name: grpc, containerPort: 50051}, {name: metrics, containerPort: 9464}]
          startupProbe: {tcpSocket: {port: grpc}, periodSeconds: 2, failureThreshold: 150}
          readinessProbe: {grpc: {port: 50051}, periodSeconds: 3, timeoutSeconds: 10}
          # Not the health service, since an outage of Redis is no reason to end the runners.
          livenessProbe: {tcpSocket: {port: grpc}, periodSeconds: 20, timeoutSeconds: 10}
          resources:
            # Running jobs' folders are in /tmp, and a pod that uses more disk than it asked for is evicted first.
            requests: {cpu: "1", memory: 2Gi, ephemeral-storage: 20Gi}
            limits: {cpu: "4", memory: 8Gi}
          volumeMounts:
            - {name: runs, mountPath: /runs}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            - {name: secrets, mountPath: /secrets, readOnly: true}
      volumes:
        - {name: runs, persistentVolumeClaim: {claimName: runs}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
        - name: secrets
          secret:
            secretName: trouper-secrets
            items:
              - {key: api-token, path: api/token}
              - {key: ray-token, path: ray/token}
              - {key: redis-url, path: redis/url}
---
apiVersion: v1
kind: Service
metadata: {name: api}
spec:
  selector: {app: api}
  ports: [{name: grpc, port: 50051, appProtocol: grpc}]
---
# For Prometheus, which scrapes each replica, even one that has lost the store.
apiVersion: v1
kind: Service
metadata: {name: api-replicas}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: api}
  ports: [{name: metrics, port: 9464}]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: runs}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 50Gi}}
