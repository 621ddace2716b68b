{{- /* These exist only during an uninstall. The Job runs as the controller, which can see the caches. */}}
{{- $part := list . "uninstall" .Values.controller }}
{{- $name := include "weightcache.name" $part }}
{{- $account := include "weightcache.name" (list . "controller") }}
{{- define "weightcache.beforeUninstall" -}}
{{ include "weightcache.localMetadata" (initial .) }}
annotations:
  helm.sh/hook: pre-delete
  helm.sh/hook-weight: {{ last . | quote }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
{{- end }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "weightcache.beforeUninstall" (list . "uninstall" 0) | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, create, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "weightcache.beforeUninstall" (list . "uninstall" 1) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $account }}, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: batch/v1
kind: Job
metadata: {{- include "weightcache.beforeUninstall" (list . "uninstall" 2) | nindent 2 }}
spec:
  template:
    {{- $pod := include "weightcache.pod" $part | fromYaml }}
    {{- $_ := set $pod.spec "serviceAccountName" $account }}
    metadata: {{- toYaml $pod.metadata | nindent 6 }}
    spec:
      {{- toYaml $pod.spec | nindent 6 }}
      restartPolicy: Never
      containers:
        - {{ include "weightcache.container" $part | indent 10 | trim }}
          args: [uninstall, {{ print .Release.Namespace "/" (include "weightcache.name" (list . "node-agent")) | quote }}]
          {{- include "weightcache.unprivileged" . | nindent 10 }}
