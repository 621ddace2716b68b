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
    additionalPrinterColumns:
    - name: Model
      type: string
      jsonPath: .spec.model
    - name: Ready
      type: string
      jsonPath: .status.ready
    - name: Status
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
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
              model:
                description: '`hf://NAME[@REVISION]`, `pvc://CLAIM/PATH`, or an absolute path in the image.'
                maxLength: 1024
                type: string
                x-kubernetes-validations:
                - message: must be hf://NAME[@REVISION], pvc://CLAIM/PATH or an absolute path in the image
                  rule: self.matches('^(hf://[^@ ]+(@[^ ]+)?|pvc://[a-z0-9]([-a-z0-9.]*[a-z0-9])?(/.*)?|/.+)$')
              engine:
                properties:
                  name:
                    default: auto
                    description: '`transformers` caches a loaded model and `safetensors` the tensors as stored.
                      `auto` is the first where it knows the model''s config.'
                    enum:
                    - auto
                    - safetensors
                    - transformers
                    type: string
                  image:
                    description: The image that the engine pods run. The daemon runs in it too, with `python3`.
                    minLength: 1
                    type: string
                required:
                - image
                type: object
                description: What loads the model.
              replicas:
                default: 1
                description: How many daemon pods hold a copy of the weights.
                maximum: 256
                minimum: 0
                type: integer
              gpus:
                default: 1
                description: GPUs for each replica. 0 keeps the weights in host memory.
                maximum: 1
                minimum: 0
                type: integer
              transport:
                default: auto
                description: How engines map the weights. `auto` is `vmm` with a GPU and `memfd` without. `ipc`
                  puts daemon and engine pods in the node's IPC and PID namespaces.
                enum:
                - auto
                - vmm
                - ipc
                - memfd
                type: string
              placement:
                enum:
                - Pod
                default: Pod
                description: 'Where the daemon runs: in a pod of its own, which outlives engine pods.'
                type: string
              autotune:
                default: Auto
                description: Whether to tune FlashInfer's kernels. `Auto` serves untuned where it cannot, and `Required`
                  does not become ready.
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
                      If it fails, the replica does not become ready.'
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
                    description: The limit for tuning, again for the function, and again for the clean-up.
                    maximum: 86400
                    minimum: 1
                    type: integer
                type: object
                default: {}
                description: What runs between the load and `Ready`.
            required:
            - model
            - engine
            type: object
            x-kubernetes-validations:
            - message: 'transport memfd is host memory: set gpus to 0'
              rule: self.transport != 'memfd' || self.gpus == 0
            - message: 'transports vmm and ipc need a GPU: set gpus to 1'
              rule: '!(self.transport in [''vmm'', ''ipc'']) || self.gpus > 0'
          status:
            properties:
              observedGeneration:
                type: integer
                description: The generation of the spec that this describes.
              replicas:
                default: 0
                description: How many daemon pods exist.
                type: integer
              readyReplicas:
                default: 0
                description: How many of them serve the current spec.
                type: integer
              ready:
                type: string
                description: Ready and wanted replicas, such as `1/2`.
              size:
                type: string
                description: The size of one replica's weights.
              replicaStatuses:
                description: One entry for each daemon pod.
                items:
                  properties:
                    pod:
                      description: The daemon pod.
                      type: string
                    node:
                      type: string
                      description: Its node, once it is scheduled.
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
                    gpus:
                      items:
                        type: string
                      type: array
                      description: The UUIDs of its GPUs.
                    enginePods:
                      default: 0
                      description: How many engine pods are bound to it.
                      type: integer
                  required:
                  - pod
                  type: object
                type: array
              conditions:
                description: '`Scheduled`, `WeightsLoaded`, `Autotuned`, `WorkspaceReleased`, `Ready` and `Degraded`.'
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
