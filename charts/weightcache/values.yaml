# docs/api.md#chart-values describes each of these.

# The operator's image, from `make image`. Daemon and engine pods run it too, as an init container.
image:
  repository: weightcache-operator
  tag: dev
  pullPolicy: IfNotPresent
# For the chart's own pods, as in [{name: registry}].
imagePullSecrets: []
# Engine pods mount the image as a volume, and start sooner. `auto` does so where a trial has shown it to work.
imageVolumes: auto

# Where WeightCaches and engines may be. Each must exist. Empty means all.
namespaces: []

gpu:
  # The DeviceClass of GPUs under dynamic resource allocation.
  deviceClass: gpu.nvidia.com
  # Set false where the container runtime ignores NVIDIA_VISIBLE_DEVICES. GKE and Bottlerocket need no setting.
  visibleDevices: true

controller:
  # One leads, and the others stand by.
  replicas: 1
  resources:
    requests: {cpu: 50m, memory: 160Mi}
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}

webhook:
  # No engine pod can be created while none answers.
  replicas: 2
  # A private GKE cluster lets the API server reach this one. On EKS Fargate the kubelet has it, so choose another.
  port: 10250
  certManager:
    # Otherwise the chart makes a certificate, and keeps it across upgrades.
    enabled: false
    # As in {kind: ClusterIssuer, name: internal}. Empty means a self-signed CA.
    issuerRef: {}
  resources:
    requests: {cpu: 50m, memory: 160Mi}
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}

nodeAgent:
  # The folder on each node that holds each cache's sockets and compiled kernels, so it must allow exec.
  # Existing caches do not follow a change.
  root: /var/lib/weightcache
  # The most that one cache's compile caches may hold on a node.
  folderLimit: 20Gi
  resources:
    requests: {cpu: 10m, memory: 128Mi}
  # A cache can start only on a node that has an agent.
  nodeSelector: {kubernetes.io/os: linux}
  tolerations:
    - operator: Exists
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}

# For the chart's own pods, and for the daemon and engine pods of a replica that spans nodes.
networkPolicy:
  enabled: true
  # The NetworkPolicy peers that may read the operator's metrics. Empty means any.
  metricsFrom: []
  # The API server's ports, as in [443, 6443]. Empty allows every outgoing TCP port.
  apiServerPorts: []

# The first three need the Prometheus operator. `labels` are for its selectors.
monitoring:
  serviceMonitor: {enabled: false, interval: 30s, labels: {}}
  podMonitor: {enabled: false, interval: 30s, labels: {}}
  prometheusRule: {enabled: false, labels: {}, disabledAlerts: []}
  dashboard:
    enabled: false
    # Empty means the release's.
    namespace: ""
    labels: {grafana_dashboard: "1"}
