# `kubectl apply -k k8s/submit` trains job.yaml.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: trouper
resources: [submit.yaml]
images: [{name: trouper, newName: trouper, newTag: local}] # Name the same one as the cluster's overlay.
configMapGenerator: [{name: job, files: [job.yaml]}]
