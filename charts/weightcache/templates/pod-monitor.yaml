{{- $monitor := .Values.monitoring.podMonitor }}
{{- if $monitor.enabled }}
{{- /* One for each role, or an engine's own port named "metrics" would be scraped as a keeper's. */}}
{{- range list
  (dict "role" "daemon" "port" "metrics" "cacheLabel" "owner")
  (dict "role" "engine" "port" "wc-metrics" "cacheLabel" "cache") }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "weightcache.localMetadata" (list $ "keeper" (dict "suffix" .role "labels" $monitor.labels)) | nindent 2 }}
spec:
  namespaceSelector:
    {{- if $.Values.namespaces }}
    matchNames: {{ toJson $.Values.namespaces }}
    {{- else }}
    any: true
    {{- end }}
  selector:
    matchLabels: {weightcache.io/role: {{ .role }}}
  podMetricsEndpoints:
    - port: {{ .port }}
      interval: {{ $monitor.interval }}
      relabelings:
        - {action: replace, targetLabel: job, replacement: weightcache-keeper}
        - {action: replace, targetLabel: cache_namespace, sourceLabels: [__meta_kubernetes_namespace]}
        - {action: replace, targetLabel: cache, sourceLabels: [__meta_kubernetes_pod_label_weightcache_io_{{ .cacheLabel }}]}
{{- end }}
{{- end }}
