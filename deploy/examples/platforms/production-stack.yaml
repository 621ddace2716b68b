# Values for the chart vllm-stack of vLLM's production stack. The label is all that is ours.
servingEngineSpec:
  modelSpec:
    - name: qwen
      podLabels:
        weightcache.io/cache: auto
      repository: vllm/vllm-openai
      tag: v0.36.0
      modelURL: Qwen/Qwen3-8B
      replicaCount: 1
      requestCPU: 4
      requestMemory: 16Gi
      requestGPU: 1
      pvcStorage: 50Gi # the daemon downloads to this claim too
      vllmConfig:
        maxModelLen: 8192
