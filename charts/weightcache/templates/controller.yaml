{{- $part := list . "controller" }}
{{- include "weightcache.account" $part }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "weightcache.metadata" $part | nindent 2 }}
rules:
  - {apiGroups: [weightcache.io], resources: [weightcaches], verbs: [get, list, watch]}
  - {apiGroups: [weightcache.io], resources: [weightcaches/status], verbs: [update]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods/eviction, events, secrets], verbs: [create]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch, create]}
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [list, watch, create, delete]}
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "weightcache.metadata" $part | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  # There is no leader election, so two must never run at once.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "weightcache.selector" $part | nindent 6 }}
  template:
    metadata:
      labels: {{- include "weightcache.selector" $part | nindent 8 }}
    spec:
      serviceAccountName: {{ include "weightcache.name" $part }}
      containers:
        - name: controller
          {{- include "weightcache.kopfContainer" . | nindent 10 }}
          args:
            - controller
            - --image={{ include "weightcache.image" . }}
            - --node-root={{ .Values.nodeAgent.root }}
          resources: {{- toYaml .Values.controller.resources | nindent 12 }}
