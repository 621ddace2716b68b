# Written by `make generate`. Do not edit.
apiVersion: v1
kind: Namespace
metadata:
  name: weightcache-system
  labels:
    pod-security.kubernetes.io/enforce: privileged
