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
            {{- if include "weightcache.onOpenShift" . }}
            - --selinux-label=system_u:object_r:container_file_t:s0
            {{- end }}
          securityContext:
            runAsUser: 0
            {{- if include "weightcache.onOpenShift" . }}
            # No confined type may write to a folder of the node, or label one.
            seLinuxOptions: {type: spc_t}
            {{- end }}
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
