{{/* Helpers that take a list take the root context, a component's name, and then what they say. */}}

{{- define "weightcache.name" -}}
{{ (first .).Release.Name }}-{{ index . 1 }}
{{- end }}

{{- define "weightcache.selector" -}}
app.kubernetes.io/name: weightcache
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{/* Takes an optional dict: a `suffix` for the name, and more `labels`. */}}
{{- define "weightcache.metadata" -}}
{{- $root := first . }}
{{- $options := append . dict | rest | rest | first }}
{{- $labels := include "weightcache.selector" . | fromYaml }}
{{- $_ := set $labels "app.kubernetes.io/version" $root.Chart.AppVersion }}
{{- $_ := set $labels "app.kubernetes.io/managed-by" $root.Release.Service -}}
name: {{ include "weightcache.name" . }}{{ with $options.suffix }}-{{ . }}{{ end }}
labels: {{- merge $labels ($options.labels | default dict) | toYaml | nindent 2 }}
{{- end }}

{{/* The same, in the release's namespace. */}}
{{- define "weightcache.localMetadata" -}}
{{ include "weightcache.metadata" . }}
namespace: {{ (first .).Release.Namespace | quote }}
{{- end }}

{{/* An upgrade with --reuse-values may lack the value. */}}
{{- define "weightcache.webhookPort" -}}
{{ .Values.webhook.port | default 10250 }}
{{- end }}

{{/* Empty on any other cluster. Takes the root context. */}}
{{- define "weightcache.onOpenShift" -}}
{{ if .Capabilities.APIVersions.Has "security.openshift.io/v1" }}true{{ end }}
{{- end }}

{{- define "weightcache.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag }}
{{- end }}
