# For KServe's LLMInferenceService. The label is all that is ours.
apiVersion: serving.kserve.io/v1alpha2
kind: LLMInferenceService
metadata:
  name: qwen
spec:
  labels:
    weightcache.io/cache: auto
  model:
    name: Qwen/Qwen3-8B
    # With hf:// or s3://, see the annotation in kserve-s3.yaml, which here goes in spec.annotations.
    uri: pvc://models/qwen3-8b
  template:
    containers:
      - name: main
        image: vllm/vllm-openai:v0.36.0
        env:
          - {name: VLLM_ADDITIONAL_ARGS, value: --max-model-len 8192}
          - {name: USER, value: engine} # torch needs a name for a uid that the image does not know
        securityContext:
          runAsUser: 1000 # KServe refuses root, which is this image's user
        resources:
          limits: {nvidia.com/gpu: 1}
