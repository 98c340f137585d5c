apiVersion: apps/v1
kind: Deployment
metadata: {name: grafana}
spec:
  strategy: {type: Recreate}
  selector: {matchLabels: {app: grafana}}
  template:
    metadata: {labels: {app: grafana}}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsUser: 472, runAsGroup: 472, fsGroup: 472}
      containers:
        - name: grafana
          image: grafana/grafana:12.1.0
          envFrom: [{configMapRef: {name: grafana-settings}}]
          ports: [{name: http, containerPort: 3000}]
          startupProbe: {httpGet: {path: /api/health, port: http}, periodSeconds: 5, failureThreshold: 60}
          readinessProbe: {httpGet: {path: /api/health, port: http}, periodSeconds: 5, timeoutSeconds: 10}
          livenessProbe: {tcpSocket: {port: http}, periodSeconds: 30, timeoutSeconds: 10}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {cpu: "1", memory: 1Gi}
          volumeMounts:
            - {name: data, mountPath: /var/lib/grafana}
            - {name: tmp, mountPath: /tmp}
            - {name: dashboards, mountPath: /etc/grafana/dashboards, readOnly: true}
            - {name: provisioning, mountPath: /etc/grafana/provisioning, readOnly: true}
            - {name: secrets, mountPath: /secrets, readOnly: true}
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: grafana}}
        - {name: tmp, emptyDir: {}}
        - {name: dashboards, configMap: {name: grafana-dashboards}}
        - name: provisioning
          configMap:
            name: grafana-provisioning
            items:
              - {key: dashboards.yml, path: dashboards/trouper.yml}
              - {key: datasource.yml, path: datasources/trouper.yml}
        - name: secrets
          secret: {secretName: trouper-secrets, items: [{key: grafana-password, path: grafana/password}]}
---
apiVersion: v1
kind: Service
metadata: {name: grafana}
spec:
  selector: {app: grafana}
  ports: [{name: http, port: 3000}]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: grafana}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 1Gi}}
