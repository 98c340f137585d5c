# It lasts as long as the training, and fails if that does. Its log shows the progress.
apiVersion: batch/v1
kind: Job
metadata: {name: submit}
spec:
  backoffLimit: 3
  podFailurePolicy: # A refused job would be refused again.
    rules: [{action: FailJob, onExitCodes: {operator: In, values: [2]}}]
  template:
    metadata: {labels: {app: submit}}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: submit
          image: trouper:local
          # Every pod of this Job has the same request id, so a second one watches the first one's job.
          command: [trouper, submit, /job/job.yaml, --wait, --request-id=$(JOB_UID), --server=api:50051]
          env:
            - {name: TROUPER_TOKEN, valueFrom: {secretKeyRef: {name: trouper-secrets, key: api-token}}}
            - name: JOB_UID
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {cpu: "1", memory: 512Mi}
          volumeMounts: [{name: job, mountPath: /job, readOnly: true}]
      volumes: [{name: job, configMap: {name: job}}]
