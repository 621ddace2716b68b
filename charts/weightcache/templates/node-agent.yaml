{{- $part := list . "node-agent" }}
{{- include "weightcache.account" $part }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "weightcache.metadata" $part | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [list, watch]}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "weightcache.metadata" $part | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels: {{- include "weightcache.selector" $part | nindent 6 }}
  template:
    metadata:
      labels: {{- include "weightcache.selector" $part | nindent 8 }}
    spec:
      serviceAccountName: {{ include "weightcache.name" $part }}
      nodeSelector: {kubernetes.io/os: linux}
      tolerations:
        - operator: Exists
      containers:
        - name: node-agent
          image: {{ include "weightcache.image" . | quote }}
          args: [node-agent, --node-root=/sockets]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            # DAC_OVERRIDE lets it remove what keepers made under their own uids.
            capabilities: {drop: [ALL], add: [DAC_OVERRIDE]}
            seccompProfile: {type: RuntimeDefault}
          resources: {{- toYaml .Values.nodeAgent.resources | nindent 12 }}
          volumeMounts:
            - {name: sockets, mountPath: /sockets}
      volumes:
        - name: sockets
          hostPath: {path: {{ .Values.nodeAgent.root | quote }}, type: DirectoryOrCreate}
