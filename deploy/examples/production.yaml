# A gated model and its draft, on two GPU replicas. docs/api.md describes each field.
apiVersion: weightcache.io/v1alpha1
kind: WeightCache
metadata:
  name: llama
spec:
  model: hf://meta-llama/Llama-3.1-8B-Instruct@main # a commit keeps all replicas alike
  engine:
    name: transformers
    image: weightcache-example-engine:dev
    args: [--dtype=bfloat16]
  components:
    - name: draft
      model: pvc://models/llama-1b
  hub:
    tokenSecret: {name: hub, key: token}
    downloadClaim: downloads
  replicas: 2
  enginesPerReplica: 2 # if a GPU has room for two engines beside the weights
  gpus: 1
  gpuAccess: Auto
  podTemplate:
    nodeSelector: {nvidia.com/gpu.present: "true"}
    imagePullSecrets: [{name: registry}]
    resources:
      requests: {cpu: 2, memory: 8Gi}
