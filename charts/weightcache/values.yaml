# The operator's image, from `make image`. Daemon and engine pods run it too, as an init container.
image:
  repository: weightcache-operator
  tag: dev

controller:
  resources:
    requests: {cpu: 50m, memory: 160Mi}

webhook:
  replicas: 1
  resources:
    requests: {cpu: 50m, memory: 160Mi}

nodeAgent:
  # The folder on each node that holds each cache's sockets and compiled kernels, so it must allow exec.
  # Existing caches do not follow a change.
  root: /var/lib/weightcache
  resources:
    requests: {cpu: 10m, memory: 128Mi}
