# A model over two nodes of eight GPUs. It needs LeaderWorkerSet, and a claim `models` that both nodes can read.
apiVersion: weightcache.io/v1alpha1
kind: WeightCache
metadata:
  name: large
spec:
  model: pvc://models/large
  engine:
    name: vllm
    image: vllm/vllm-openai:v0.36.0
    args: [--pipeline-parallel-size=2] # tensor parallelism takes the other GPUs
  gpus: 8
  nodes: 2
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: large
spec:
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart
    workerTemplate: # the leader's too
      metadata:
        labels:
          weightcache.io/cache: large
      spec:
        containers:
          - name: engine
            image: vllm/vllm-openai:v0.36.0
            command: [sh, -c]
            args:
              - |
                if [ "$LWS_WORKER_INDEX" = 0 ]; then role="--host 0.0.0.0"; else role=--headless; fi
                exec vllm serve /models/large --nnodes 2 --node-rank "$LWS_WORKER_INDEX" \
                  --master-addr "$LWS_LEADER_ADDRESS" --port 8000 $role
            resources:
              limits: {nvidia.com/gpu: 8}
            volumeMounts:
              - {name: models, mountPath: /models, readOnly: true}
              - {name: shm, mountPath: /dev/shm}
        volumes:
          - {name: models, persistentVolumeClaim: {claimName: models}}
          - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: Service
metadata:
  name: large-leader
spec:
  selector:
    leaderworkerset.sigs.k8s.io/name: large
    leaderworkerset.sigs.k8s.io/worker-index: "0"
  ports:
    - {name: http, port: 80, targetPort: 8000}
