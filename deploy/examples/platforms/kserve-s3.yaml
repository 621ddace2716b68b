# For KServe's InferenceService. The label and the annotation are all that is ours.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: qwen
spec:
  predictor:
    labels:
      weightcache.io/cache: auto
    annotations:
      weightcache.io/download: once # so give each version of the weights a new path
    serviceAccountName: models # KServe finds the store's keys through it, for the daemon too
    model:
      modelFormat: {name: vLLM}
      runtimeVersion: v0.36.0
      storageUri: s3://models/qwen3-8b/v1
      args: [--max-model-len=8192]
      resources:
        # The daemon gets these too, and the runtime's own 2Gi is too little for a load.
        limits: {cpu: 4, memory: 16Gi, nvidia.com/gpu: 1}
