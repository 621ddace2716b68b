# Two ways to use a GPU that is too small for everything at once. docs/engines.md#models-that-do-not-fit explains both.
#
# A pipeline whose components are placed by measurement.
apiVersion: weightcache.io/v1alpha1
kind: WeightCache
metadata:
  name: pipeline
spec:
  model: pvc://models/pipeline/unet # tier GPU, the default
  engine:
    image: your-pipeline:dev # with diffusers, and pipeline/draw.py in /app
  components:
    - name: text_encoder
      model: pvc://models/pipeline/text_encoder
      tier: Auto
    - name: vae
      model: pvc://models/pipeline/vae
      tier: Host
  warmup:
    function: /app/draw.py:warm_up
  residency:
    workload: 262144 # in that function's unit: here 512 x 512 pixels
    probeSize: 147456
    gpuMemory: 20Gi
---
# Two models that take turns.
apiVersion: weightcache.io/v1alpha1
kind: WeightCache
metadata:
  name: turns
spec:
  model: hf://Qwen/Qwen2.5-7B-Instruct
  engine:
    name: transformers
    image: weightcache-example-engine:dev
  components:
    - name: coder
      model: hf://Qwen/Qwen2.5-Coder-7B-Instruct
  enginesPerReplica: 2
  residency:
    parking: true
    idleSeconds: 600
