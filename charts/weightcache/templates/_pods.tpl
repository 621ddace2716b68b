{{/* A pod template up to its containers. Takes the component's values. */}}
{{- define "weightcache.pod" -}}
{{- $values := last . -}}
metadata:
  labels:
    {{- include "weightcache.selector" . | nindent 4 }}
    {{- with $values.podLabels }}{{ toYaml . | nindent 4 }}{{ end }}
  {{- with $values.podAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  serviceAccountName: {{ include "weightcache.name" . }}
  {{- with (first .).Values.imagePullSecrets }}
  imagePullSecrets: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- range $key, $value := pick $values "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
  {{- if $value }}{{ dict $key $value | toYaml | nindent 2 }}{{ end }}
  {{- end }}
{{- end }}

{{/* What every container has. Takes the component's values. */}}
{{- define "weightcache.container" -}}
name: {{ index . 1 }}
image: {{ include "weightcache.image" (first .) | quote }}
imagePullPolicy: {{ (first .).Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- with (last .).resources }}
resources: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "weightcache.unprivileged" -}}
securityContext:
  runAsNonRoot: true
  {{- /* OpenShift gives each namespace its own users, and refuses any other. */}}
  {{- if not (include "weightcache.onOpenShift" .) }}
  runAsUser: 65532
  {{- end }}
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* What the controller's and the webhook's containers add to every container's. */}}
{{- define "weightcache.server" -}}
{{ include "weightcache.unprivileged" . }}
# Patient, as a node that is loading a model has little CPU to spare.
startupProbe:
  httpGet: {port: 8080, path: /healthz}
  periodSeconds: 1
  timeoutSeconds: 5
  failureThreshold: 300
livenessProbe:
  httpGet: {port: 8080, path: /healthz}
  periodSeconds: 10
  timeoutSeconds: 10
  failureThreshold: 6
readinessProbe:
  httpGet: {port: 8080, path: /healthz}
  periodSeconds: 5
  timeoutSeconds: 10
  failureThreshold: 4
{{- end }}

{{/* The controller and the webhook must agree on these. Takes the root context. */}}
{{- define "weightcache.gpuArgs" -}}
- --device-class={{ .Values.gpu.deviceClass }}
{{- if not .Values.gpu.visibleDevices }}
- --no-visible-devices
{{- end }}
{{- end }}

{{/* And on this. With no flag they go by a trial. */}}
{{- define "weightcache.imageVolumeArgs" -}}
{{- if kindIs "bool" .Values.imageVolumes -}}
- {{ ternary "--image-volumes" "--no-image-volumes" .Values.imageVolumes }}
{{- end }}
{{- end }}

{{/* A Deployment up to its containers. Takes the component's values. */}}
{{- define "weightcache.deployment" -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "weightcache.localMetadata" (initial .) | nindent 2 }}
spec:
  replicas: {{ (last .).replicas }}
  # Spelt out, so that an upgrade replaces whatever strategy is there.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "weightcache.selector" . | nindent 6 }}
  template:
    {{- include "weightcache.pod" . | nindent 4 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels: {{- include "weightcache.selector" . | nindent 14 }}
{{- end }}
