# `kubectl apply -k k8s/submit` trains job.yaml.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: trouper
resources: [submit.yaml]
configMapGenerator: [{name: job, files: [job.yaml]}]
