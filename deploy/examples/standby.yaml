# An engine with a warm standby in its container. Passes Pod Security "restricted".
apiVersion: weightcache.io/v1alpha1
kind: WeightCache
metadata:
  name: smollm
spec:
  model: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  engine:
    name: transformers
    image: weightcache-example-engine:dev
  gpus: 0
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: smollm
spec:
  selector:
    matchLabels: {app: smollm}
  template:
    metadata:
      labels:
        app: smollm
        weightcache.io/cache: smollm
      annotations:
        weightcache.io/run: standby # or fork, which keeps no second engine
    spec:
      containers:
        - name: engine
          image: weightcache-example-engine:dev
          command: [python3, /app/stream.py]
          args: [HuggingFaceTB/SmolLM2-135M-Instruct, --warm-up]
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            tcpSocket: {port: http} # the port opens with the first engine, and stays open through restarts
            periodSeconds: 1
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
---
apiVersion: v1
kind: Service
metadata:
  name: smollm
spec:
  selector: {app: smollm}
  ports:
    - {name: http, port: 80, targetPort: http}
