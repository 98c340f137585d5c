# What Trouper needs of a RayCluster, under KubeRay 1.5.1 or newer. The overlay doesn't apply this file.
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: raycluster, namespace: default}
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token} # KubeRay then keeps a token in a Secret with the cluster's name.
  headGroupSpec:
    # A replay shard reserves memory and no CPU, so a head with memory to offer would be given some.
    rayStartParams: {num-cpus: "0", memory: "0", node-manager-port: "6380"}
    template:
      spec:
        containers:
          - name: ray-head
            image: trouper:local
            resources: {limits: {cpu: "1", memory: 4Gi}}
            # KubeRay adds its own in place of either that is missing, and those need wget, which the image lacks.
            readinessProbe: {tcpSocket: {port: 6380}}
            livenessProbe: {tcpSocket: {port: 6380}, initialDelaySeconds: 60}
  workerGroupSpecs:
    - groupName: workers
      replicas: 2
      rayStartParams: {node-manager-port: "6380"}
      template:
        spec:
          containers:
            - name: ray-worker
              image: trouper:local
              resources: {limits: {cpu: "4", memory: 8Gi}}
              readinessProbe: {tcpSocket: {port: 6380}}
              livenessProbe: {tcpSocket: {port: 6380}, initialDelaySeconds: 60}
