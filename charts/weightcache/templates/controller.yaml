{{- $part := list . "controller" .Values.controller }}
{{- $name := include "weightcache.name" $part }}
{{- /* One name for every release, so that the next one here can call the keepers that this one leaves. */}}
{{- $key := "weightcache-authority" }}
{{- include "weightcache.deployment" $part }}
      initContainers:
        # The kubelet reads the Secret for the controller, which may only create Secrets.
        - {{ include "weightcache.container" (list . "make-key" .Values.controller) | indent 10 | trim }}
          args: [make-key, {{ print .Release.Namespace "/" $key | quote }}]
          {{- include "weightcache.unprivileged" . | nindent 10 }}
      containers:
        - {{ include "weightcache.container" $part | indent 10 | trim }}
          args:
            - controller
            - {{ print "--image=" (include "weightcache.image" .) | quote }}
            - {{ print "--node-root=" .Values.nodeAgent.root | quote }}
            - --volume-owner={{ $name }}
            - --lease={{ .Release.Namespace }}/{{ $name }}
            {{- range .Values.namespaces }}
            - --namespace={{ . }}
            {{- end }}
            {{- if not .Values.networkPolicy.enabled }}
            - --no-network-policies
            {{- end }}
            {{- include "weightcache.gpuArgs" . | nindent 12 }}
            {{- include "weightcache.imageVolumeArgs" . | nindent 12 }}
          env:
            # Its identity in the Lease. Without it kopf looks up the user's name, and this uid has none.
            - name: POD_ID
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: WEIGHTCACHE_AUTHORITY_KEY
              valueFrom: {secretKeyRef: {name: {{ $key }}, key: key.pem}}
          ports:
            - {name: health, containerPort: 8080}
            - {name: metrics, containerPort: 8081}
          {{- include "weightcache.server" . | nindent 10 }}
