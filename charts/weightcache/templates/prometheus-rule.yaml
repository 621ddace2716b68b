{{- $values := .Values.monitoring.prometheusRule }}
{{- if $values.enabled }}
{{- $group := first (.Files.Get "files/alerts.yaml" | fromYaml).groups }}
{{- $unknown := $values.disabledAlerts | default list }}
{{- $rules := list }}
{{- range $group.rules }}
{{- if has .alert $unknown }}
{{- $unknown = without $unknown .alert }}
{{- else }}
{{- $rules = append $rules . }}
{{- end }}
{{- end }}
{{- with $unknown }}
{{- fail (print "monitoring.prometheusRule.disabledAlerts: no alert is named " (join " or " .) ". See docs/api.md#alerts") }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "weightcache.localMetadata" (list . "alerts" (dict "labels" $values.labels)) | nindent 2 }}
spec:
  groups:
    - name: {{ $group.name }}
      rules: {{- toYaml $rules | nindent 8 }}
{{- end }}
