{{- $part := list . "webhook" }}
{{- $name := include "weightcache.name" $part }}
{{- /* An upgrade keeps the certificate, so that running webhooks stay trusted. */}}
{{- $tls := (lookup "v1" "Secret" .Release.Namespace $name).data }}
{{- if not $tls }}
{{- $host := printf "%s.%s.svc" $name .Release.Namespace }}
{{- $ca := genCA "weightcache" 3650 }}
{{- $cert := genSignedCert $name nil (list $host) 3650 $ca }}
{{- $tls = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $cert.Cert) "tls.key" (b64enc $cert.Key) }}
{{- end }}
{{- include "weightcache.account" $part }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "weightcache.metadata" $part | nindent 2 }}
rules:
  - {apiGroups: [weightcache.io], resources: [weightcaches], verbs: [get]}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "weightcache.metadata" $part | nindent 2 }}
  namespace: {{ .Release.Namespace }}
type: kubernetes.io/tls
data: {{- toYaml $tls | nindent 2 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "weightcache.metadata" $part | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  selector: {{- include "weightcache.selector" $part | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: https}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "weightcache.metadata" $part | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  replicas: {{ .Values.webhook.replicas }}
  selector:
    matchLabels: {{- include "weightcache.selector" $part | nindent 6 }}
  template:
    metadata:
      labels: {{- include "weightcache.selector" $part | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      containers:
        - name: webhook
          {{- include "weightcache.kopfContainer" . | nindent 10 }}
          args:
            - webhook
            - --image={{ include "weightcache.image" . }}
            - --tls-dir=/tls
          ports:
            - {name: https, containerPort: 9443}
          readinessProbe:
            tcpSocket: {port: https}
            periodSeconds: 2
          resources: {{- toYaml .Values.webhook.resources | nindent 12 }}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: {{ $name }}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  {{- include "weightcache.metadata" $part | nindent 2 }}
webhooks:
  - name: engines.weightcache.io
    admissionReviewVersions: [v1]
    sideEffects: None
    # An engine that slipped through unwired would take traffic with no gate. Only labelled pods come here.
    failurePolicy: Fail
    clientConfig:
      service: {name: {{ $name }}, namespace: {{ .Release.Namespace }}, path: /inject}
      caBundle: {{ get $tls "ca.crt" }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
    objectSelector:
      matchExpressions:
        - {key: weightcache.io/cache, operator: Exists}
    namespaceSelector:
      matchExpressions:
        - key: kubernetes.io/metadata.name
          operator: NotIn
          values:
            - kube-system
            {{- /* A first try installs everything in "default", and its engines must still be wired. */}}
            {{- if ne .Release.Namespace "default" }}
            - {{ .Release.Namespace | quote }}
            {{- end }}
