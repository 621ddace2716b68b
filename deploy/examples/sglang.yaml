# SGLang. The Deployment is an ordinary one, but for one label.
apiVersion: weightcache.io/v1alpha1
kind: WeightCache
metadata:
  name: sglang
spec:
  model: hf://Qwen/Qwen3-8B
  engine:
    name: sglang
    image: lmsysorg/sglang:v1.0.1
  gpus: 1
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sglang
spec:
  selector:
    matchLabels: {app: sglang}
  template:
    metadata:
      labels:
        app: sglang
        weightcache.io/cache: sglang
    spec:
      enableServiceLinks: false # or the Service would set SGLANG_PORT, which SGLang reads
      containers:
        - name: engine
          image: lmsysorg/sglang:v1.0.1
          command: [sh, -c]
          args:
            - |
              exec python3 -m sglang.launch_server --model-path Qwen/Qwen3-8B \
                --host 0.0.0.0 --port 30000
          ports:
            - {name: http, containerPort: 30000}
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10 # it generates a token
          resources:
            limits: {nvidia.com/gpu: 1}
---
apiVersion: v1
kind: Service
metadata:
  name: sglang
spec:
  selector: {app: sglang}
  ports:
    - {name: http, port: 80, targetPort: http}
