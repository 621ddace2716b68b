{{- range $component := list "controller" "webhook" }}
{{- if gt (int (get $.Values $component).replicas) 1 }}
{{- $part := list $ $component }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "weightcache.localMetadata" $part | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "weightcache.selector" $part | nindent 6 }}
{{- end }}
{{- end }}
