{{- $values := .Values.monitoring.dashboard }}
{{- if $values.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "weightcache.metadata" (list . "dashboard" (dict "labels" $values.labels)) | nindent 2 }}
  namespace: {{ $values.namespace | default .Release.Namespace | quote }}
data:
  weightcache.json: | {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
