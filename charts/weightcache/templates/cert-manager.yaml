{{- $part := list . "webhook" }}
{{- $name := include "weightcache.name" $part }}
{{- $issuer := .Values.webhook.certManager.issuerRef }}
{{- if .Values.webhook.certManager.enabled }}
{{- if not $issuer }}
{{- $issuer = dict "kind" "Issuer" "name" (print $name "-ca") }}
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {{- include "weightcache.localMetadata" (append $part (dict "suffix" "self-signed")) | nindent 2 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {{- include "weightcache.localMetadata" (append $part (dict "suffix" "ca")) | nindent 2 }}
spec:
  isCA: true
  commonName: weightcache
  duration: 87600h0m0s
  # A renewed CA must still vouch for the certificate that is being served.
  privateKey: {rotationPolicy: Never}
  secretName: {{ $name }}-ca
  issuerRef: {kind: Issuer, name: {{ $name }}-self-signed}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {{- include "weightcache.localMetadata" (append $part (dict "suffix" "ca")) | nindent 2 }}
spec:
  ca: {secretName: {{ $name }}-ca}
{{- end }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {{- include "weightcache.localMetadata" $part | nindent 2 }}
spec:
  dnsNames: [{{ $name }}.{{ .Release.Namespace }}.svc]
  usages: [digital signature, key encipherment, server auth]
  privateKey: {rotationPolicy: Always}
  # Not the name of the chart's own Secret, which Helm could not take back from cert-manager.
  secretName: {{ $name }}-tls
  issuerRef: {{- toYaml $issuer | nindent 4 }}
{{- end }}
