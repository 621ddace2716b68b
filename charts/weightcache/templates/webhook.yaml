{{- $part := list . "webhook" }}
{{- $name := include "weightcache.name" $part }}
{{- $managed := .Values.webhook.certManager.enabled }}
{{- $tls := dict }}
{{- if not $managed }}
{{- /* An upgrade keeps the certificate, so that running webhooks stay trusted. */}}
{{- $tls = (lookup "v1" "Secret" .Release.Namespace $name).data }}
{{- if not $tls }}
{{- $host := printf "%s.%s.svc" $name .Release.Namespace }}
{{- $ca := genCA "weightcache" 3650 }}
{{- $cert := genSignedCert $name nil (list $host) 3650 $ca }}
{{- $tls = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $cert.Cert) "tls.key" (b64enc $cert.Key) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata: {{- include "weightcache.localMetadata" $part | nindent 2 }}
type: kubernetes.io/tls
data: {{- toYaml $tls | nindent 2 }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "weightcache.localMetadata" $part | nindent 2 }}
spec:
  selector: {{- include "weightcache.selector" $part | nindent 4 }}
  ports:
    # By name, so that pods on an earlier port serve until they have rolled.
    - {name: https, port: 443, targetPort: https}
---
{{ include "weightcache.deployment" (append $part .Values.webhook) }}
      containers:
        - {{ include "weightcache.container" (append $part .Values.webhook) | indent 10 | trim }}
          args:
            - webhook
            - {{ print "--image=" (include "weightcache.image" .) | quote }}
            - --tls-dir=/tls
            - --port={{ include "weightcache.webhookPort" . }}
            {{- range .Values.namespaces }}
            - {{ print "--namespace=" . | quote }}
            {{- end }}
            {{- include "weightcache.gpuArgs" . | nindent 12 }}
            {{- include "weightcache.imageVolumeArgs" . | nindent 12 }}
          ports:
            - {name: https, containerPort: {{ include "weightcache.webhookPort" . }}}
            - {name: health, containerPort: 8080}
            - {name: metrics, containerPort: 8081}
          {{- include "weightcache.server" . | nindent 10 }}
          # Calls keep coming until every node has seen the pod leave the Service.
          lifecycle:
            preStop: {sleep: {seconds: 5}}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: {{ $name }}{{ if $managed }}-tls{{ end }}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  {{- /* Webhooks run in order of name, and ours must see what KServe's has added, whatever the release. */}}
  {{- $metadata := include "weightcache.metadata" $part | fromYaml }}
  name: weightcache-{{ trimPrefix "weightcache-" $name }}
  labels: {{- toYaml $metadata.labels | nindent 4 }}
  {{- if $managed }}
  annotations:
    cert-manager.io/inject-ca-from: {{ .Release.Namespace }}/{{ $name }}
  {{- end }}
webhooks:
  - name: engines.weightcache.io
    admissionReviewVersions: [v1]
    sideEffects: None
    reinvocationPolicy: Never
    # An engine that slipped through unwired would take traffic with no gate. Only labelled pods come here.
    failurePolicy: Fail
    clientConfig:
      service: {name: {{ $name }}, namespace: {{ quote .Release.Namespace }}, path: /inject}
      {{- if not $managed }}
      caBundle: {{ get $tls "ca.crt" }}
      {{- end }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
    objectSelector:
      matchExpressions:
        - {key: weightcache.io/cache, operator: Exists}
    namespaceSelector:
      matchExpressions:
        - key: kubernetes.io/metadata.name
          {{- if .Values.namespaces }}
          operator: In
          values: {{ toJson .Values.namespaces }}
          {{- else }}
          operator: NotIn
          values:
            - kube-system
            {{- /* A first try installs everything in "default", and its engines must still be wired. */}}
            {{- if ne .Release.Namespace "default" }}
            - {{ .Release.Namespace | quote }}
            {{- end }}
          {{- end }}
