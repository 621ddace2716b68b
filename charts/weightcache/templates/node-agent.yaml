{{- $part := list . "node-agent" .Values.nodeAgent -}}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "weightcache.localMetadata" (initial $part) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "weightcache.selector" $part | nindent 6 }}
  template:
    {{- include "weightcache.pod" $part | nindent 4 }}
      containers:
        - {{ include "weightcache.container" $part | indent 10 | trim }}
          args:
            - node-agent
            - --node-root=/sockets
            - --folder-limit={{ .Values.nodeAgent.folderLimit }}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            # DAC_OVERRIDE lets it remove what keepers made under their own uids.
            capabilities: {drop: [ALL], add: [DAC_OVERRIDE]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: sockets, mountPath: /sockets}
      volumes:
        - name: sockets
          hostPath: {path: {{ .Values.nodeAgent.root | quote }}, type: DirectoryOrCreate}
