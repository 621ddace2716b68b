# A cache and its engine. Passes Pod Security "restricted".
apiVersion: weightcache.io/v1alpha1
kind: WeightCache
metadata:
  name: smollm
spec:
  model: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  engine:
    name: transformers
    image: weightcache-example-engine:dev
  gpus: 0 # host memory, so that it runs anywhere; 1 keeps the weights on a GPU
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
        weightcache.io/cache: smollm # the one addition to an ordinary Deployment
    spec:
      containers:
        - name: engine
          image: weightcache-example-engine:dev
          args: [HuggingFaceTB/SmolLM2-135M-Instruct]
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            tcpSocket: {port: http}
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
