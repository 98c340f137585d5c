# Each worker has one NVIDIA GPU. Build the image with --build-arg TORCH=cuda; the cluster needs NVIDIA's device plugin.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
images: [{name: trouper, newTag: local-cuda}]
patches: [{path: ray-worker.yaml}]
