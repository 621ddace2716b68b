{{/* Helpers that take a list take the root context and a component's name. */}}

{{- define "weightcache.name" -}}
{{ (first .).Release.Name }}-{{ last . }}
{{- end }}

{{- define "weightcache.selector" -}}
app.kubernetes.io/name: weightcache
app.kubernetes.io/instance: {{ (first .).Release.Name }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "weightcache.metadata" -}}
name: {{ include "weightcache.name" . }}
labels:
  {{- include "weightcache.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "weightcache.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag }}
{{- end }}

{{/* What the two kopf programs' containers share. */}}
{{- define "weightcache.kopfContainer" -}}
image: {{ include "weightcache.image" . | quote }}
env:
  # Without it kopf looks up the user's name, and this uid has none.
  - name: POD_ID
    valueFrom: {fieldRef: {fieldPath: metadata.name}}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
startupProbe:
  httpGet: {port: 8080, path: /healthz}
  periodSeconds: 1
  failureThreshold: 180
livenessProbe:
  httpGet: {port: 8080, path: /healthz}
  timeoutSeconds: 5
{{- end }}

{{/* A component's service account, bound to the cluster role of the same name. */}}
{{- define "weightcache.account" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "weightcache.metadata" . | nindent 2 }}
  namespace: {{ (first .).Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "weightcache.metadata" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "weightcache.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "weightcache.name" . }}
    namespace: {{ (first .).Release.Namespace }}
{{- end }}
