# Stock vLLM. The Deployment is an ordinary one, but for one label and one optional annotation.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels:
        app: vllm
        weightcache.io/cache: auto
      annotations:
        weightcache.io/run: fork # after a crash, vLLM restarts in place with its imports done
    spec:
      enableServiceLinks: false # or the Service would set VLLM_PORT, which vLLM reads
      containers:
        - name: engine
          image: vllm/vllm-openai:v0.36.0
          args: [Qwen/Qwen3-8B, --max-model-len, "8192", --host, 0.0.0.0]
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            limits: {nvidia.com/gpu: 1}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm
spec:
  selector: {app: vllm}
  ports:
    - {name: http, port: 80, targetPort: http}
