{{/* A role and its binding to the component's account. Takes a dict: `rules`, and any `namespace` and `suffix`. */}}
{{- define "weightcache.grant" -}}
{{- $grant := last . }}
{{- $kind := empty $grant.namespace | ternary "ClusterRole" "Role" }}
{{- $metadata := include "weightcache.metadata" . | fromYaml }}
{{- with $grant.namespace }}{{ $_ := set $metadata "namespace" . }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules: {{- $grant.rules | trim | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $metadata.name }}}
subjects:
  - kind: ServiceAccount
    name: {{ include "weightcache.name" . }}
    namespace: {{ (first .).Release.Namespace | quote }}
{{- end }}

{{/* A component's account, with its cluster rules and any namespaced ones, which follow `namespaces`. */}}
{{- define "weightcache.account" -}}
{{- $part := initial . }}
{{- $rules := last . }}
{{- $namespaces := (first .).Values.namespaces }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "weightcache.localMetadata" $part | nindent 2 }}
{{- $everywhere := $rules.cluster }}
{{- if and $rules.namespaced $namespaces }}
{{- range $namespaces }}
{{- include "weightcache.grant" (append $part (dict "rules" $rules.namespaced "namespace" .)) }}
{{- end }}
{{- else if $rules.namespaced }}
{{- $everywhere = print $everywhere $rules.namespaced }}
{{- end }}
{{- include "weightcache.grant" (append $part (dict "rules" $everywhere)) }}
{{- end }}
