{{- $part := list . "controller" .Values.controller }}
{{- $name := include "weightcache.name" $part }}
{{- include "weightcache.deployment" $part }}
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
            {{- include "weightcache.gpuArgs" . | nindent 12 }}
          ports:
            - {name: health, containerPort: 8080}
            - {name: metrics, containerPort: 8081}
          {{- include "weightcache.server" . | nindent 10 }}
