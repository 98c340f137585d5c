apiVersion: apps/v1
kind: Deployment
metadata: {name: ray-worker, namespace: trouper}
spec:
  template:
    spec:
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      containers:
        - name: ray-worker
          resources:
            requests: {cpu: "7", memory: 24Gi, nvidia.com/gpu: 1}
            limits: {cpu: "7", memory: 24Gi, nvidia.com/gpu: 1}
      volumes:
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 6Gi}}
