# Written by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: weightcaches.weightcache.io
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: weightcache.io
  scope: Namespaced
  names:
    kind: WeightCache
    plural: weightcaches
    singular: weightcache
    shortNames:
    - wc
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
        labelSelectorPath: .status.selector
    additionalPrinterColumns:
    - name: Model
      type: string
      jsonPath: .status.resolved.model
    - name: Ready
      type: string
      jsonPath: .status.ready
    - name: Engines
      type: string
      jsonPath: .status.engines
    - name: Status
      type: string
      jsonPath: .status.reason
    - name: Size
      type: string
      jsonPath: .status.size
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        description: Keeps a model's weights resident for the engine pods that name it.
        required:
        - spec
        properties:
          metadata:
            type: object
          spec:
            properties:
              targetRef:
                properties:
                  kind:
                    description: Its kind.
                    enum:
                    - Deployment
                    - StatefulSet
                    - LeaderWorkerSet
                    type: string
                  name:
                    description: Its name, in the cache's namespace.
                    maxLength: 253
                    type: string
                    x-kubernetes-validations:
                    - message: must be the name of an object, in lower case
                      rule: self.matches('^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$')
                required:
                - kind
                - name
                type: object
                description: A workload with this cache's label, whose pods the replicas follow. Unless this spec
                  gives them, a daemon pod copies an engine pod's image, GPUs, variables, volumes, user, limits,
                  service account and node constraints, and the init containers that fill those volumes. For vLLM
                  and SGLang it copies the model and the arguments too. A pod gets a new replica if it differs in
                  the image, the model, the GPUs, a claim, a flag that shapes the weights or a variable such as
                  `VLLM_*`.
              retainSeconds:
                default: 600
                description: With `targetRef`, how long a replica keeps its weights and its GPUs after its last
                  engine has gone. It goes sooner if another replica of the cache needs its GPU, or if the workload
                  loses the label.
                maximum: 2147483647
                minimum: 0
                type: integer
              model:
                description: '`hf://NAME[@REVISION]`, `pvc://CLAIM/PATH`, `s3://BUCKET/PATH`, `gs://BUCKET/PATH`,
                  `oci://IMAGE`, or an absolute path in the daemon''s container. The kubelet pulls an `oci://` image,
                  so status shows its errors but no progress. A pod of vLLM or SGLang that names that URL gets the
                  same volume and pull secrets.'
                maxLength: 1024
                type: string
                x-kubernetes-validations:
                - message: must be hf://NAME[@REVISION], pvc://CLAIM/PATH, s3://BUCKET/PATH, gs://BUCKET/PATH, oci://IMAGE
                    or an absolute path in the image
                  rule: self.matches('^(hf://[^@ ]+(@[^ ]+)?|pvc://[a-z0-9]([-a-z0-9.]*[a-z0-9])?(/.*)?|(s3|gs)://[^/
                    ]+(/.*)?|oci://[A-Za-z0-9][A-Za-z0-9._:/@-]*[A-Za-z0-9_]|/.+)$')
                - message: 'must stay within its claim or bucket: write the path without ..'
                  rule: '!self.matches(''^(pvc|s3|gs)://.*/[.][.](/|$)'')'
              engine:
                properties:
                  name:
                    default: auto
                    description: '`transformers` caches a loaded model and `safetensors` the tensors as stored.
                      `auto` is the first where it knows the model''s config. `vllm` and `sglang` cache what that
                      engine itself loads. `vllm-plugin` is another name for `vllm`. vLLM loads the `Dense` layers
                      of Sentence Transformers from its own disk.'
                    enum:
                    - auto
                    - safetensors
                    - transformers
                    - vllm
                    - vllm-plugin
                    - sglang
                    type: string
                  image:
                    description: The image that the engine pods run. The daemon runs in it too, with `python3`.
                    minLength: 1
                    type: string
                  args:
                    description: '`--dtype=DTYPE`, `--tensor-parallel=RANKS`, `--writable=PATTERN`, `--subfolder=PATH`,
                      `--variant=NAME` and `--trust-remote-code`, which holds for every component. For vLLM and
                      SGLang, the engine''s own arguments. Those for clients, such as `--port`, are dropped, and
                      those that the keeper sets, such as `--model` and `--revision`, are refused. Tensor parallelism
                      defaults to the GPUs that the other sizes leave. Features that move or change weights are
                      refused, such as sleep mode, offloading, expert load balancing and weight transfer.'
                    items:
                      maxLength: 1024
                      minLength: 1
                      type: string
                    maxItems: 64
                    type: array
                type: object
                x-kubernetes-validations:
                - message: args must be --dtype=auto|bfloat16|float16|float32|float64, --tensor-parallel=1 to 64,
                    --writable=PATTERN, --subfolder=PATH, --variant=NAME or --trust-remote-code, unless the engine
                    is vLLM or SGLang
                  rule: self.name in ['vllm', 'vllm-plugin', 'sglang'] || !has(self.args) || self.args.all(each,
                    each.matches('^--(dtype=(auto|bfloat16|float16|float32|float64)|tensor-parallel=([1-9]|[1-5][0-9]|6[0-4])|(writable|subfolder|variant)=.+|trust-remote-code)$'))
                description: What loads the model.
                default: {}
              tier:
                default: GPU
                description: Where `spec.model` lives. `Host` is host memory, from which engines bring it to the
                  GPU for each forward pass. `Auto` is either, as a measurement decides.
                enum:
                - GPU
                - Host
                - Auto
                type: string
              components:
                description: Further models for each replica to hold, such as a draft. vLLM's draft is cached if
                  it is in the `--speculative-config` of `engine.args`, or if it is standalone and the component
                  `draft`. Any other draft loads from the engine's disk.
                items:
                  properties:
                    name:
                      description: What engines pass to `attach`.
                      maxLength: 63
                      type: string
                      x-kubernetes-validations:
                      - message: must be letters, digits, _ and -, and not start with -
                        rule: self.matches('^[A-Za-z0-9_][A-Za-z0-9_-]*$')
                    model:
                      description: As `spec.model`.
                      maxLength: 1024
                      type: string
                      x-kubernetes-validations:
                      - message: must be hf://NAME[@REVISION], pvc://CLAIM/PATH, s3://BUCKET/PATH, gs://BUCKET/PATH,
                          oci://IMAGE or an absolute path in the image
                        rule: self.matches('^(hf://[^@ ]+(@[^ ]+)?|pvc://[a-z0-9]([-a-z0-9.]*[a-z0-9])?(/.*)?|(s3|gs)://[^/
                          ]+(/.*)?|oci://[A-Za-z0-9][A-Za-z0-9._:/@-]*[A-Za-z0-9_]|/.+)$')
                      - message: 'must stay within its claim or bucket: write the path without ..'
                        rule: '!self.matches(''^(pvc|s3|gs)://.*/[.][.](/|$)'')'
                    engine:
                      default: auto
                      description: As `spec.engine.name`.
                      enum:
                      - auto
                      - safetensors
                      - transformers
                      - vllm
                      - vllm-plugin
                      - sglang
                      type: string
                    args:
                      description: As `spec.engine.args`.
                      items:
                        maxLength: 1024
                        minLength: 1
                        type: string
                      maxItems: 32
                      type: array
                    tier:
                      default: GPU
                      description: As `spec.tier`, which it does not inherit.
                      enum:
                      - GPU
                      - Host
                      - Auto
                      type: string
                  required:
                  - name
                  - model
                  type: object
                  x-kubernetes-validations:
                  - message: args must be --dtype=auto|bfloat16|float16|float32|float64, --tensor-parallel=1 to
                      64, --writable=PATTERN, --subfolder=PATH, --variant=NAME or --trust-remote-code, unless the
                      engine is vLLM or SGLang
                    rule: self.engine in ['vllm', 'vllm-plugin', 'sglang'] || !has(self.args) || self.args.all(each,
                      each.matches('^--(dtype=(auto|bfloat16|float16|float32|float64)|tensor-parallel=([1-9]|[1-5][0-9]|6[0-4])|(writable|subfolder|variant)=.+|trust-remote-code)$'))
                maxItems: 16
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
                x-kubernetes-validations:
                - message: the name model is spec.model's
                  rule: self.all(c, c.name != 'model')
                - message: 'vLLM and SGLang need their weights on the GPU: leave out tier'
                  rule: self.all(c, c.tier == 'GPU' || !(c.engine in ['vllm', 'vllm-plugin', 'sglang']))
              hub:
                properties:
                  tokenSecret:
                    properties:
                      name:
                        description: A Secret in the cache's namespace.
                        maxLength: 253
                        type: string
                        x-kubernetes-validations:
                        - message: must be the name of an object, in lower case
                          rule: self.matches('^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$')
                      key:
                        default: token
                        description: Its key.
                        minLength: 1
                        type: string
                    required:
                    - name
                    type: object
                    description: The token for a private or gated model.
                  storeSecret:
                    maxLength: 253
                    type: string
                    x-kubernetes-validations:
                    - message: must be the name of an object, in lower case
                      rule: self.matches('^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$')
                    description: 'A Secret with KServe''s keys: `AWS_ACCESS_KEY_ID`, `AWS_SECRET_ACCESS_KEY` and
                      any other variable for `s3://`, and `gcloud-application-credentials.json` for `gs://`. The
                      key must be allowed to list the model''s folder and read its objects. Without a Secret, the
                      keeper uses IRSA, EKS Pod Identity or Workload Identity through `podTemplate.serviceAccountName`,
                      or a public Cloud Storage bucket. KServe''s annotations are not read, so give variables, here
                      or in `podTemplate.env`: `S3_ENDPOINT` and `S3_USE_HTTPS` (or `AWS_ENDPOINT_URL`) for `s3-endpoint`
                      and `s3-usehttps`, `AWS_DEFAULT_REGION` for `s3-region`, `S3_VERIFY_SSL` for `s3-verifyssl`,
                      `AWS_CA_BUNDLE` for `s3-cabundle`, `S3_USER_VIRTUAL_BUCKET` for `s3-usevirtualbucket`, and
                      `awsAnonymousCredential` for `s3-useanoncredential`.'
                  downloadClaim:
                    maxLength: 253
                    type: string
                    x-kubernetes-validations:
                    - message: must be the name of an object, in lower case
                      rule: self.matches('^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$')
                    description: A PersistentVolumeClaim that keeps downloads when a daemon pod is replaced. Every
                      replica mounts it. Without it, only a cache with `targetRef` downloads to the engine pod's
                      own claim, such as one at `/root/.cache`.
                type: object
                description: For `hf://`, `s3://` and `gs://` models.
              replicas:
                default: 1
                description: How many daemon pods hold a copy of the weights. A rollout or a drain may add as many
                  again, and no more.
                maximum: 256
                minimum: 0
                type: integer
              enginesPerReplica:
                maximum: 1024
                minimum: 1
                type: integer
                description: The most engine pods that share a replica. By default that is 1 with GPUs or `targetRef`,
                  and otherwise any number. Only the default lets a successor start beside the pod that it replaces.
              gpus:
                default: 1
                description: GPUs for each daemon pod, over which the model is sharded. 0 keeps the weights in host
                  memory.
                maximum: 16
                minimum: 0
                type: integer
              nodes:
                default: 1
                description: How many daemon pods, each on another node, make one replica. With more than 1, the
                  cache can have no `components`. Its daemon pods load and are replaced together, and must reach
                  each other on any port. An engine that spans nodes never starts beside the one that it replaces.
                maximum: 64
                minimum: 1
                type: integer
              gpuAccess:
                default: Auto
                description: How daemon and engine get the same GPUs. With `DRA` both name one ResourceClaim. A
                  pod that got the wrong replica's claim is made again, which a Job counts as a failure. With `DevicePlugin`
                  the daemon reserves the GPUs, and the engine is told their names. With `SameContainer` the keeper
                  runs in the engine's container, which must have a `command`, and a failed liveness probe loses
                  the weights. A `Sidecar` cache gets that route if it has a `targetRef`, or with `Auto` under the
                  GPU Operator's NRI plugin. `Auto` follows from the cluster's drivers, nodes and quotas. It keeps
                  a route that is in use, unless its target moves to other nodes. It passes over DRA where a claim
                  would escape the namespace's quota on `nvidia.com/gpu`, unless the DeviceClass has that `extendedResourceName`.
                  It also does so under Karpenter or GKE's node auto-provisioning, which add no node for a claim
                  by default, unless only DRA offers GPUs. It prefers the device plugin if the pod may go to a node
                  that has only that. While its own pool has no node it goes by the other nodes, so set this if
                  yours will differ. A target's pod with a claim for its GPUs takes DRA.
                enum:
                - Auto
                - DRA
                - DevicePlugin
                - SameContainer
                type: string
              runtimeClassName:
                maxLength: 253
                type: string
                x-kubernetes-validations:
                - message: must be the name of an object, in lower case
                  rule: self.matches('^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$')
                description: For daemon pods, and for engine pods that name none.
              transport:
                default: auto
                description: How engines map the weights. `auto` is `vmm` with a GPU and `memfd` without. `vmm`
                  is read-only GPU memory that a file descriptor owns, and `memfd` is host memory in a sealed file.
                  Both need only the socket folder. `ipc` is writable GPU memory that a process owns, with a CUDA
                  context. Use it only where the driver cannot export descriptors. Daemon and engine must then share
                  their IPC and PID namespaces. With `Pod` placement they get the node's, which needs Pod Security
                  `privileged`.
                enum:
                - auto
                - vmm
                - ipc
                - memfd
                type: string
              placement:
                default: Pod
                description: 'Where the daemon runs: in a pod of its own, which outlives engine pods, or in each
                  engine''s pod, where it outlives the engine''s container. It cannot change. A sidecar takes the
                  pod''s ports 7480 and 7481, and needs limits in `podTemplate.resources` for the pod to stay `Guaranteed`.
                  If a change of a `Sidecar` cache restarts the workload, that happens at once, with no trial. Deleting
                  such a cache leaves its pods running.'
                enum:
                - Pod
                - Sidecar
                type: string
                x-kubernetes-validations:
                - message: 'cannot change: make another WeightCache'
                  rule: self == oldSelf
              podTemplate:
                properties:
                  labels:
                    additionalProperties:
                      type: string
                    description: For the daemon pod.
                    maxProperties: 64
                    type: object
                    x-kubernetes-validations:
                    - message: keys under weightcache.io/ are the operator's
                      rule: self.all(key, !key.startsWith('weightcache.io/'))
                  annotations:
                    additionalProperties:
                      type: string
                    description: For the daemon pod.
                    maxProperties: 64
                    type: object
                    x-kubernetes-validations:
                    - message: keys under weightcache.io/ are the operator's
                      rule: self.all(key, !key.startsWith('weightcache.io/'))
                  nodeSelector:
                    additionalProperties:
                      type: string
                    description: As in a pod.
                    type: object
                  affinity:
                    x-kubernetes-preserve-unknown-fields: true
                    description: As in a pod.
                    type: object
                  tolerations:
                    description: As in a pod. With GPUs, `nvidia.com/gpu` is tolerated too.
                    items:
                      x-kubernetes-preserve-unknown-fields: true
                      type: object
                    type: array
                  priorityClassName:
                    type: string
                    description: As in a pod.
                  serviceAccountName:
                    type: string
                    description: As in a pod. Its token is not mounted.
                  securityContext:
                    properties:
                      runAsUser:
                        maximum: 2147483647
                        minimum: 0
                        type: integer
                        description: 65532 by default, or with `targetRef` the engine's user. It must be able to
                          read the model.
                      fsGroup:
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                        description: 65532 by default, if there is a `hub.downloadClaim`.
                      supplementalGroups:
                        items:
                          type: integer
                        type: array
                        description: For a volume that only some group can read.
                    type: object
                    description: The daemon's user and groups.
                  imagePullSecrets:
                    description: As in a pod.
                    items:
                      x-kubernetes-preserve-unknown-fields: true
                      properties:
                        name:
                          maxLength: 253
                          minLength: 1
                          type: string
                      required: &id001
                      - name
                      type: object
                    type: array
                  volumes:
                    description: As in a pod.
                    items:
                      x-kubernetes-preserve-unknown-fields: true
                      properties:
                        name:
                          maxLength: 253
                          minLength: 1
                          type: string
                      required: *id001
                      type: object
                    maxItems: 32
                    type: array
                    x-kubernetes-list-map-keys:
                    - name
                    x-kubernetes-list-type: map
                    x-kubernetes-validations:
                    - message: names weightcache-* are the operator's
                      rule: self.all(v, !v.name.startsWith('weightcache-'))
                  volumeMounts:
                    description: For the keeper's container.
                    items:
                      x-kubernetes-preserve-unknown-fields: true
                      properties:
                        name:
                          maxLength: 253
                          minLength: 1
                          type: string
                      required: *id001
                      type: object
                    maxItems: 32
                    type: array
                  env:
                    description: For the keeper's container.
                    items:
                      x-kubernetes-preserve-unknown-fields: true
                      properties:
                        name:
                          maxLength: 253
                          minLength: 1
                          type: string
                      required: *id001
                      type: object
                    type: array
                    x-kubernetes-list-map-keys:
                    - name
                    x-kubernetes-list-type: map
                  resources:
                    properties:
                      requests:
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                        description: 'Where neither this nor a limit is set, the default is 100m of CPU, and memory
                          for the builders: 256Mi, plus 1Gi for each GPU and each further component, or 3Gi with
                          vLLM or SGLang. The operator raises a memory request that is too small for weights in
                          the host tier or parked. With `gpus: 0`, add the weights yourself.'
                        type: object
                        x-kubernetes-validations:
                        - message: ask for GPUs with spec.gpus
                          rule: '!(''nvidia.com/gpu'' in self)'
                      limits:
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                        description: 'With `gpus: 0`, the weights count as memory. With `targetRef`, the default
                          is the engine''s limits, which count against a quota again and cap the default request.'
                        type: object
                        x-kubernetes-validations:
                        - message: ask for GPUs with spec.gpus
                          rule: '!(''nvidia.com/gpu'' in self)'
                    type: object
                    description: For the keeper's container.
                type: object
                description: Settings for the daemon's pod and container.
              autotune:
                default: Auto
                description: Whether to tune FlashInfer's kernels. `Auto` serves untuned where it cannot, and `Required`
                  does not become ready. vLLM and SGLang tune themselves. For other engines the keeper tunes `mm_bf16`
                  on each bfloat16 matrix, which needs `flashinfer-python` and the CUDA toolkit in the image. That
                  helps only code that calls this function, which transformers does not. It uses FlashInfer's private
                  calls, and has run only with 0.7.2.post1.
                enum:
                - Auto
                - Required
                - 'Off'
                - false
                x-kubernetes-preserve-unknown-fields: true
              warmup:
                properties:
                  function:
                    maxLength: 1024
                    type: string
                    description: '`MODULE:FUNCTION` or `/PATH/FILE.py:FUNCTION` in the image, to call on the weights.
                      If it fails, the replica does not become ready. The file can also be on the model''s claim,
                      at `/mnt/weightcache-model`.'
                    x-kubernetes-validations:
                    - message: must be MODULE:FUNCTION or /PATH/FILE.py:FUNCTION
                      rule: self.matches('^([A-Za-z_][A-Za-z0-9_.]*|/.+[.]py):[A-Za-z_][A-Za-z0-9_]*$')
                  maxTokens:
                    default: 2048
                    description: The most tokens that engines put through the model at once. Kernels are tuned at
                      steps up to it.
                    maximum: 1048576
                    minimum: 1
                    type: integer
                  timeoutSeconds:
                    default: 1800
                    description: The limit for tuning, again for the function, and again for the clean-up. It also
                      limits each start of vLLM or SGLang in a build, so raise it for a large model.
                    maximum: 86400
                    minimum: 1
                    type: integer
                type: object
                description: What runs between the load and `Ready`.
                default: {}
              residency:
                properties:
                  workload:
                    maximum: 1099511627776
                    minimum: 1
                    type: integer
                    description: The largest size that engines run, in the unit of `warmup.function`, such as tokens
                      or pixels. Without it, `Auto` components stay on the host.
                  probeSize:
                    maximum: 1099511627776
                    minimum: 1
                    type: integer
                    description: The size to measure with. By default the workload.
                  promotion:
                    default: true
                    description: '`false` measures nothing, and leaves `Auto` components on the host.'
                    type: boolean
                  gpuMemory:
                    x-kubernetes-int-or-string: true
                    description: The most that the weights and an engine may take on each GPU, such as `20Gi`. By
                      default all of it. The warm-up is held to this, and engines are not. `Auto` leaves 4 GiB of
                      it free, but at least 10% and at most 20%.
                    x-kubernetes-validations:
                    - message: must be bytes above 0, such as 20Gi or 1500M
                      rule: 'type(self) == int ? self > 0 && self < 1000000000000000 : self.matches(''^([0-9]{1,15}|[0-9]{1,6}([.][0-9]{1,3})?[MGT]i?)$'')
                        && self.matches(''[1-9]'')'
                  parking:
                    default: false
                    description: Whether the least recently used component with no lease moves to host memory when
                      another needs room. A keeper that restarts loads parked components again.
                    type: boolean
                  idleSeconds:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: Also park a component that has had no lease for so long. It implies `parking`.
                type: object
                description: How `Auto` components are placed, and when components are parked. Weights on the host
                  count as the daemon pod's memory, so the operator raises its request. That needs Kubernetes 1.33,
                  and does not work for a running pod with DRA. The first pod is scheduled before the size is known,
                  so set the request yourself if nodes are tight. Leave any limit well above it.
                default: {}
            type: object
            x-kubernetes-validations:
            - message: give model and engine.image, or a targetRef for them to follow from
              rule: has(self.targetRef) || (has(self.model) && has(self.engine.image))
            - message: 'with targetRef, leave out replicas, gpus and nodes: the workload decides them'
              rule: '!has(self.targetRef) || (self.replicas == 1 && self.gpus == 1 && self.nodes == 1)'
            - message: 'with targetRef, a Sidecar is in the engine''s own container: leave out gpuAccess'
              rule: '!has(self.targetRef) || self.placement == ''Pod'' || self.gpuAccess in [''Auto'', ''SameContainer'']'
            - message: 'transport memfd is host memory: set gpus to 0'
              rule: self.transport != 'memfd' || self.gpus == 0
            - message: 'transports vmm and ipc need a GPU: set gpus to 1'
              rule: '!(self.transport in [''vmm'', ''ipc'']) || self.gpus > 0'
            - message: 'gpuAccess needs a GPU: set gpus to 1'
              rule: self.gpuAccess == 'Auto' || self.gpus > 0
            - message: 'gpuAccess SameContainer runs the daemon in the engine''s pod: set placement to Sidecar'
              rule: self.gpuAccess != 'SameContainer' || self.placement == 'Sidecar'
            - message: 'the safetensors engine cannot shard a model: set gpus to 1'
              rule: self.gpus <= 1 || self.engine.name != 'safetensors'
            - message: 'tiers Host and Auto need a GPU to run on: set gpus to 1, or leave out tier'
              rule: self.gpus > 0 || (self.tier == 'GPU' && (!has(self.components) || self.components.all(c, c.tier
                == 'GPU')))
            - message: 'vLLM and SGLang need their weights on the GPU: leave out tier'
              rule: self.tier == 'GPU' || !(self.engine.name in ['vllm', 'vllm-plugin', 'sglang'])
            - message: 'parking frees a GPU''s memory: set gpus to 1'
              rule: self.gpus > 0 || !(has(self.residency) && (self.residency.parking || has(self.residency.idleSeconds)))
            - message: nodes needs the engine vllm or sglang, and placement Pod
              rule: self.nodes == 1 || (self.engine.name in ['vllm', 'vllm-plugin', 'sglang'] && self.placement
                == 'Pod')
            - message: a replica that spans nodes takes no components
              rule: self.nodes == 1 || !has(self.components) || size(self.components) == 0
            - message: 'with placement Sidecar each engine pod is a replica: scale the Deployment, and leave out
                replicas and enginesPerReplica'
              rule: self.placement == 'Pod' || (self.replicas == 1 && !has(self.enginesPerReplica))
            - message: 'with placement Sidecar the pod is the engine''s: podTemplate takes only imagePullSecrets,
                volumes, volumeMounts, env and resources'
              rule: self.placement == 'Pod' || !has(self.podTemplate) || !(has(self.podTemplate.labels) || has(self.podTemplate.annotations)
                || has(self.podTemplate.nodeSelector) || has(self.podTemplate.affinity) || has(self.podTemplate.tolerations)
                || has(self.podTemplate.priorityClassName) || has(self.podTemplate.serviceAccountName) || has(self.podTemplate.securityContext))
            - message: each of podTemplate.volumeMounts must name one of podTemplate.volumes
              rule: self.placement != 'Pod' || !has(self.podTemplate) || !has(self.podTemplate.volumeMounts) ||
                self.podTemplate.volumeMounts.all(m, has(self.podTemplate.volumes) && self.podTemplate.volumes.exists(v,
                v.name == m.name))
          status:
            properties:
              observedGeneration:
                type: integer
                description: The generation of the spec that this describes.
              resolved:
                properties:
                  placement:
                    description: Where the daemons run.
                    type: string
                  model:
                    type: string
                    description: The spec's model, or that of the target's newest pod.
                  image:
                    type: string
                    description: The daemons' image, while all agree.
                  gpuAccess:
                    type: string
                    description: How daemon and engine get the same GPUs.
                  gpuNaming:
                    type: string
                    description: With `DevicePlugin`, how the container runtime is told an engine's GPUs. `UUID`,
                      for the plain plugin, and `CDI`, the GPU Operator's default, put their names in `NVIDIA_VISIBLE_DEVICES`.
                      `NRI`, for its NRI plugin, puts them in the pod's annotations.
                  gpuRuntimeClass:
                    type: string
                    description: With `CDI`, the runtime class of engine pods that name none.
                  enginesPerReplica:
                    type: integer
                    description: Absent where there is no limit.
                  engine:
                    type: string
                    description: The engine that loads the model, once a replica has said.
                  transport:
                    type: string
                    description: The transport, once a replica has said.
                  revision:
                    type: string
                    description: The commit of a hub model, while all replicas agree.
                  dtype:
                    type: string
                    description: The dtype that vLLM or SGLang has come to, once a replica has loaded.
                  pythonPath:
                    type: string
                    description: The `PYTHONPATH` of `spec.engine.image`, once a daemon pod has said and while all
                      agree.
                  pythonVersion:
                    type: string
                    description: Likewise, the version of its `python3`.
                  imageVolumes:
                    type: boolean
                    description: Whether image volumes have passed their trial beside every daemon pod that has
                      had one.
                required:
                - placement
                type: object
                description: The current spec, with each automatic choice made.
              replicas:
                default: 0
                description: How many replicas exist.
                type: integer
              readyReplicas:
                default: 0
                description: How many of them serve the current spec.
                type: integer
              wantedReplicas:
                default: 0
                description: How many should. A rollout or a drain can raise that above `spec.replicas`.
                type: integer
              replacing:
                properties:
                  pod:
                    description: The pod whose turn it was.
                    type: string
                  newerThan:
                    description: When the newest pod had been made.
                    format: date-time
                    type: string
                required:
                - pod
                - newerThan
                type: object
                description: Only in a status that release 0.1.0 wrote.
              selector:
                type: string
                description: The labels of the replicas' pods, for the scale subresource.
              ready:
                type: string
                description: Ready and wanted replicas, such as `1/2`.
              readyEngines:
                default: 0
                description: How many engine pods are ready.
                type: integer
              engines:
                type: string
                description: Ready and existing engine pods, such as `1/2`.
              reason:
                type: string
                description: '`Ready` if all is well, and otherwise the reason that matters most.'
              failingEngines:
                items:
                  properties:
                    pod:
                      description: One of the pods that fail in this way.
                      type: string
                    workload:
                      properties:
                        kind:
                          description: Its kind.
                          enum:
                          - Deployment
                          - StatefulSet
                          - LeaderWorkerSet
                          type: string
                        name:
                          description: Its name, in the cache's namespace.
                          maxLength: 253
                          type: string
                          x-kubernetes-validations:
                          - message: must be the name of an object, in lower case
                            rule: self.matches('^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$')
                      required:
                      - kind
                      - name
                      type: object
                      description: What made it.
                    reason:
                      description: Why, in one word.
                      type: string
                    message:
                      description: Why, for people.
                      type: string
                  required:
                  - pod
                  - reason
                  - message
                  type: object
                maxItems: 8
                type: array
                description: Up to 8 ways in which engine pods fail or cannot be placed. Each is also an Event on
                  the workload.
              size:
                type: string
                description: The size of one replica's weights.
              hostMemory:
                properties:
                  bytes:
                    description: The most that one replica's weights may take, in the host tier or parked.
                    type: integer
                  request:
                    description: The least memory request that covers those, the keeper and, unless you gave a figure,
                      the builders.
                    type: string
                  specHash:
                    description: Of the spec that this holds for.
                    type: string
                required:
                - bytes
                - request
                - specHash
                type: object
                description: With tiers or parking, once a replica has said.
              waitingEngines:
                default: 0
                description: How many engine pods are not bound yet.
                type: integer
              replicaStatuses:
                description: One entry for each replica.
                items:
                  properties:
                    pod:
                      description: The daemon pod, or with `Sidecar` placement the engine pod.
                      type: string
                    upToDate:
                      default: false
                      description: Whether it runs the current spec and is not going, so that it can take new engines.
                      type: boolean
                    node:
                      type: string
                      description: Its node, once it is scheduled.
                    followers:
                      items:
                        type: string
                      type: array
                      description: With `spec.nodes`, its other daemon pods. The other fields describe the first.
                    stage:
                      type: string
                      description: Its keeper's stage, while that answers.
                    stageTimes:
                      items:
                        properties:
                          stage:
                            description: Its name.
                            type: string
                          milliseconds:
                            description: How long it took.
                            type: integer
                        required:
                        - stage
                        - milliseconds
                        type: object
                      type: array
                      description: The stages of its last load that have ended, in order.
                    engine:
                      type: string
                      description: The engine that loaded the model.
                    transport:
                      type: string
                      description: The transport in use.
                    revision:
                      type: string
                      description: The commit of a hub model.
                    digest:
                      type: string
                      description: Of the model's checkpoint.
                    bytes:
                      type: integer
                      description: All that it holds, of every component and generation, on GPUs and in host memory.
                    components:
                      items:
                        properties:
                          name:
                            description: '`model` for `spec.model`.'
                            type: string
                          tier:
                            type: string
                            description: '`GPU` or `Host`.'
                          parked:
                            default: false
                            description: Whether it waits in host memory for an attach.
                            type: boolean
                        required:
                        - name
                        type: object
                      type: array
                      description: Where each lives, once it is loaded.
                    placement:
                      properties:
                        reason:
                          description: '`Promoted`, `NoRoom`, `ProbeOutOfMemory`, `RolledBack` or `Skipped`.'
                          type: string
                        message:
                          description: What moved, or why nothing did.
                          type: string
                        capacityBytes:
                          type: integer
                          description: The memory that it may use on the fullest GPU.
                        reserveBytes:
                          type: integer
                          description: How much of that must stay free.
                        estimatedBytes:
                          type: integer
                          description: The peak that is expected at the workload, with the weights.
                        measuredBytes:
                          type: integer
                          description: The peak of the warm-up that proved the placement.
                      required:
                      - reason
                      - message
                      type: object
                      description: The decision on the `Auto` components, once it is taken.
                    gpus:
                      items:
                        type: string
                      type: array
                      description: The UUIDs of its GPUs.
                    resourceClaim:
                      type: string
                      description: The ResourceClaim that it shares with its engines.
                    enginePods:
                      default: 0
                      description: How many engine pods are bound to it.
                      type: integer
                    engines:
                      items:
                        type: string
                      type: array
                      description: The names of the first 32.
                    engineRestarts:
                      additionalProperties:
                        type: integer
                      type: object
                      description: By cause, how often vLLM has restarted inside a container since this keeper started.
                    idleSince:
                      type: string
                      description: When its last engine went, if none is waiting for it.
                      format: date-time
                    templates:
                      items:
                        type: string
                      type: array
                      description: Digests of the last pod templates that were ready on it. Only they may use it
                        once it is outdated.
                    awaited:
                      type: boolean
                      description: Whether a pod is being made again, to name its ResourceClaim.
                  required:
                  - pod
                  type: object
                type: array
              conditions:
                description: '`Scheduled`: the replicas have nodes. `WeightsLoaded`: the weights are in memory.
                  `Autotuned`: FlashInfer''s kernels are tuned. `WorkspaceReleased`: all GPU memory but the weights
                  has been freed. `Ready`: engines can attach. `UpToDate`: no replica runs an earlier spec. Each
                  of those is true only if it holds for every replica. `Degraded`: a replica or an engine pod is
                  failing or cannot be placed, or only some replicas serve. An unschedulable daemon pod that no
                  engine waits for does not count, so watch `Ready` too. `MemoryReserved`, with tiers or parking:
                  the daemon pod''s request covers the weights on the host.'
                items:
                  properties:
                    type:
                      description: Which condition this is.
                      type: string
                    status:
                      description: Whether it holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: Why, in one word.
                      type: string
                    message:
                      description: Why, for people.
                      type: string
                    observedGeneration:
                      description: The generation of the spec that this describes.
                      type: integer
                    lastTransitionTime:
                      description: When `status` last changed.
                      format: date-time
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - observedGeneration
                  - lastTransitionTime
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
            type: object
        x-kubernetes-validations:
        - rule: self.metadata.name.size() <= 63
          message: the name must be at most 63 characters, to fit in a label
