# Two ways to use a GPU that is too small for everything at once. docs/residency.md explains both.
#
# A pipeline whose components are placed by measurement.
apiVersion: weightcache.io/v1alpha1
kind: WeightCache
metadata:
  name: pipeline
spec:
  model: pvc://models/pipeline/transformer # tier GPU, the default
  engine:
    image: weightcache-example-engine:dev
  components:
    - name: text_encoder
      model: pvc://models/pipeline/text_encoder
      tier: Auto
    - name: vae
      model: pvc://models/pipeline/vae
      tier: Auto
    - name: safety_checker
      model: pvc://models/pipeline/safety_checker
      tier: Host
  warmup:
    function: /app/pipeline.py:warm_up # your own, in the image
  residency:
    workload: 1048576 # in that function's unit: here 1024 x 1024 pixels
    probeSize: 262144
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
