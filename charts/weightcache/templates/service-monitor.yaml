{{- $monitor := .Values.monitoring.serviceMonitor }}
{{- if $monitor.enabled }}
{{- range $component := list "controller" "webhook" }}
{{- $part := list $ $component }}
---
apiVersion: v1
kind: Service
metadata: {{- include "weightcache.localMetadata" (append $part (dict "suffix" "metrics")) | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "weightcache.selector" $part | nindent 4 }}
  ports:
    - {name: metrics, port: 8081, targetPort: metrics}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "weightcache.localMetadata" (append $part (dict "labels" $monitor.labels)) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "weightcache.selector" $part | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ $monitor.interval }}
      relabelings:
        # The alerts and the dashboard know the job by this name, whatever the release's is.
        - {action: replace, targetLabel: job, replacement: weightcache-{{ $component }}}
{{- end }}
{{- end }}
