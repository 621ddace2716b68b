{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
{{- range $component := list "controller" "webhook" "node-agent" }}
{{- $part := list $ $component }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "weightcache.localMetadata" $part | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "weightcache.selector" $part | nindent 6 }}
  policyTypes: [Ingress, Egress]
  {{- if ne $component "node-agent" }}
  ingress:
    # No selector can name the kubelet or the API server.
    - ports:
        - {protocol: TCP, port: 8080}
        {{- if eq $component "webhook" }}
        - {protocol: TCP, port: {{ include "weightcache.webhookPort" $ }}}
        # The pods of release 0.1.0 answer here until an upgrade has replaced them.
        - {protocol: TCP, port: 9443}
        {{- end }}
    - ports:
        - {protocol: TCP, port: 8081}
      {{- with $policy.metricsFrom }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
  {{- end }}
  egress:
    - ports:
        # Some clusters give pods the API server's name, and not its address.
        - {protocol: UDP, port: 53}
        {{- if $policy.apiServerPorts }}
        - {protocol: TCP, port: 53}
        {{- range $policy.apiServerPorts }}
        - {protocol: TCP, port: {{ . }}}
        {{- end }}
        {{- if eq $component "controller" }}
        - {protocol: TCP, port: 7480}
        {{- end }}
        {{- else }}
        - {protocol: TCP}
        {{- end }}
{{- end }}
{{- end }}
