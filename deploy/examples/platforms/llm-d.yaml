# Values for llm-d's chart llm-d-modelservice. The label is all that is ours.
modelArtifacts:
  name: Qwen/Qwen3-8B
  uri: hf://Qwen/Qwen3-8B
  size: 30Gi
  # The chart puts these in its selectors too, which cannot change, so install this as a new release.
  labels:
    weightcache.io/cache: auto
# Each of the two Deployments gets a cache of its own.
prefill:
  replicas: 1 # the chart's default is 0
  containers: &containers
    - name: vllm
      image: ghcr.io/llm-d/llm-d-cuda:v0.9.0 # its vLLM must be 0.35 or later
      modelCommand: vllmServe
      mountModelVolume: true
      args:
        - --max-model-len=8192
        - --kv-transfer-config
        - '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}'
      env:
        - name: VLLM_NIXL_SIDE_CHANNEL_HOST # or each pod tells the other to call localhost
          valueFrom: {fieldRef: {fieldPath: status.podIP}}
decode:
  containers: *containers
