# Makes the Secret trouper-secrets from random values, unless it exists. The other pods wait for it.
apiVersion: batch/v1
kind: Job
metadata: {name: make-secrets}
spec:
  ttlSecondsAfterFinished: 0 # A Job can't be changed, so it would be in an upgrade's way.
  template:
    spec:
      serviceAccountName: make-secrets
      restartPolicy: OnFailure
      securityContext: {runAsUser: 10001}
      containers:
        - name: make-secrets
          image: trouper:local
          command: [python, /opt/trouper/container/make_secrets.py, kubernetes]
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {cpu: 500m, memory: 128Mi}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: make-secrets}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: make-secrets}
rules: [{apiGroups: [""], resources: [secrets], verbs: [create]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: make-secrets}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: make-secrets}
subjects: [{kind: ServiceAccount, name: make-secrets}]
