apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- $labels := dict "rbac.authorization.k8s.io/aggregate-to-view" "true" }}
  {{- include "weightcache.metadata" (list . "view" (dict "labels" $labels)) | nindent 2 }}
rules:
  - {apiGroups: [weightcache.io], resources: [weightcaches], verbs: [get, list, watch]}
  - {apiGroups: [weightcache.io], resources: [weightcaches/status, weightcaches/scale], verbs: [get]}
---
# Kubernetes passes what `view` may do on to `edit`, and that on to `admin`.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- $labels = dict "rbac.authorization.k8s.io/aggregate-to-edit" "true" "rbac.authorization.k8s.io/aggregate-to-admin" "true" }}
  {{- include "weightcache.metadata" (list . "edit" (dict "labels" $labels)) | nindent 2 }}
rules:
  - {apiGroups: [weightcache.io], resources: [weightcaches], verbs: [create, update, patch, delete, deletecollection]}
  - {apiGroups: [weightcache.io], resources: [weightcaches/scale], verbs: [update, patch]}
