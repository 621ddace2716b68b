# The ipc transport. The operator gives daemon and engine pods hostIPC and hostPID, so the namespace
# must allow Pod Security "privileged". The default transport, vmm, needs neither.
apiVersion: weightcache.io/v1alpha1
kind: WeightCache
metadata:
  name: smollm-ipc
spec:
  model: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  engine:
    name: transformers
    image: weightcache-example-engine:dev
  gpus: 1
  transport: ipc
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: smollm-ipc
spec:
  selector:
    matchLabels: {app: smollm-ipc}
  template:
    metadata:
      labels:
        app: smollm-ipc
        weightcache.io/cache: smollm-ipc
    spec:
      containers:
        - name: engine # asks for no nvidia.com/gpu: it is given the daemon's
          image: weightcache-example-engine:dev
          args: [HuggingFaceTB/SmolLM2-135M-Instruct]
          readinessProbe:
            tcpSocket: {port: 8000}
