# Written by `make generate`. Do not edit.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/component: controller
    app.kubernetes.io/instance: weightcache
    app.kubernetes.io/name: weightcache
    app.kubernetes.io/version: 0.1.0
  name: weightcache-controller
rules:
- apiGroups:
  - ''
  resources:
  - persistentvolumes
  verbs:
  - list
  - watch
  - create
  - delete
- apiGroups:
  - ''
  resources:
  - nodes
  verbs:
  - get
  - list
- apiGroups:
  - resource.k8s.io
  resources:
  - resourceslices
  verbs:
  - list
- apiGroups:
  - resource.k8s.io
  resources:
  - deviceclasses
  resourceNames:
  - gpu.nvidia.com
  verbs:
  - get
- apiGroups:
  - nvidia.com
  resources:
  - clusterpolicies
  verbs:
  - list
- apiGroups:
  - node.k8s.io
  resources:
  - runtimeclasses
  resourceNames:
  - nvidia-cdi
  verbs:
  - get
- apiGroups:
  - rbac.authorization.k8s.io
  resources:
  - clusterroles
  resourceNames:
  - weightcache-controller
  verbs:
  - get
- apiGroups:
  - weightcache.io
  resources:
  - weightcaches
  verbs:
  - get
  - list
  - watch
  - create
  - delete
- apiGroups:
  - weightcache.io
  resources:
  - weightcaches/status
  verbs:
  - update
- apiGroups:
  - ''
  resources:
  - pods
  verbs:
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - ''
  resources:
  - pods/status
  - pods/resize
  verbs:
  - patch
- apiGroups:
  - ''
  resources:
  - pods/eviction
  - events
  - secrets
  verbs:
  - create
- apiGroups:
  - ''
  resources:
  - persistentvolumeclaims
  verbs:
  - get
  - list
  - watch
  - create
  - patch
- apiGroups:
  - ''
  resources:
  - namespaces
  verbs:
  - get
- apiGroups:
  - ''
  resources:
  - resourcequotas
  verbs:
  - list
- apiGroups:
  - resource.k8s.io
  resources:
  - resourceclaims
  verbs:
  - list
  - create
  - delete
- apiGroups:
  - resource.k8s.io
  resources:
  - resourceclaimtemplates
  verbs:
  - create
- apiGroups:
  - policy
  resources:
  - poddisruptionbudgets
  verbs:
  - create
  - delete
- apiGroups:
  - networking.k8s.io
  resources:
  - networkpolicies
  verbs:
  - list
  - create
  - delete
- apiGroups:
  - apps
  resources:
  - deployments
  - statefulsets
  verbs:
  - get
  - patch
- apiGroups:
  - leaderworkerset.x-k8s.io
  resources:
  - leaderworkersets
  verbs:
  - get
  - patch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: weightcache-edit
  labels:
    app.kubernetes.io/component: edit
    app.kubernetes.io/instance: weightcache
    app.kubernetes.io/name: weightcache
    app.kubernetes.io/version: 0.1.0
    rbac.authorization.k8s.io/aggregate-to-admin: 'true'
    rbac.authorization.k8s.io/aggregate-to-edit: 'true'
rules:
- apiGroups:
  - weightcache.io
  resources:
  - weightcaches
  verbs:
  - create
  - update
  - patch
  - delete
  - deletecollection
- apiGroups:
  - weightcache.io
  resources:
  - weightcaches/scale
  verbs:
  - update
  - patch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/component: node-agent
    app.kubernetes.io/instance: weightcache
    app.kubernetes.io/name: weightcache
    app.kubernetes.io/version: 0.1.0
  name: weightcache-node-agent
rules:
- apiGroups:
  - ''
  resources:
  - persistentvolumes
  verbs:
  - list
  - watch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: weightcache-view
  labels:
    app.kubernetes.io/component: view
    app.kubernetes.io/instance: weightcache
    app.kubernetes.io/name: weightcache
    app.kubernetes.io/version: 0.1.0
    rbac.authorization.k8s.io/aggregate-to-view: 'true'
rules:
- apiGroups:
  - weightcache.io
  resources:
  - weightcaches
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - weightcache.io
  resources:
  - weightcaches/status
  - weightcaches/scale
  verbs:
  - get
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/component: webhook
    app.kubernetes.io/instance: weightcache
    app.kubernetes.io/name: weightcache
    app.kubernetes.io/version: 0.1.0
  name: weightcache-webhook
rules:
- apiGroups:
  - resource.k8s.io
  resources:
  - deviceclasses
  resourceNames:
  - gpu.nvidia.com
  verbs:
  - get
- apiGroups:
  - nvidia.com
  resources:
  - clusterpolicies
  verbs:
  - list
- apiGroups:
  - node.k8s.io
  resources:
  - runtimeclasses
  resourceNames:
  - nvidia-cdi
  verbs:
  - get
- apiGroups:
  - weightcache.io
  resources:
  - weightcaches
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - resource.k8s.io
  resources:
  - resourceclaimtemplates
  verbs:
  - get
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/component: controller
    app.kubernetes.io/instance: weightcache
    app.kubernetes.io/name: weightcache
    app.kubernetes.io/version: 0.1.0
  name: weightcache-controller
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: weightcache-controller
subjects:
- kind: ServiceAccount
  name: weightcache-controller
  namespace: weightcache-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/component: node-agent
    app.kubernetes.io/instance: weightcache
    app.kubernetes.io/name: weightcache
    app.kubernetes.io/version: 0.1.0
  name: weightcache-node-agent
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: weightcache-node-agent
subjects:
- kind: ServiceAccount
  name: weightcache-node-agent
  namespace: weightcache-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/component: webhook
    app.kubernetes.io/instance: weightcache
    app.kubernetes.io/name: weightcache
    app.kubernetes.io/version: 0.1.0
  name: weightcache-webhook
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: weightcache-webhook
subjects:
- kind: ServiceAccount
  name: weightcache-webhook
  namespace: weightcache-system
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: weightcache-node-agent
  labels:
    app.kubernetes.io/component: node-agent
    app.kubernetes.io/instance: weightcache
    app.kubernetes.io/name: weightcache
    app.kubernetes.io/version: 0.1.0
  namespace: weightcache-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: weightcache
      app.kubernetes.io/instance: weightcache
      app.kubernetes.io/component: node-agent
  template:
    metadata:
      labels:
        app.kubernetes.io/name: weightcache
        app.kubernetes.io/instance: weightcache
        app.kubernetes.io/component: node-agent
    spec:
      serviceAccountName: weightcache-node-agent
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
      - operator: Exists
      containers:
      - name: node-agent
        image: weightcache-operator:dev
        imagePullPolicy: IfNotPresent
        terminationMessagePolicy: FallbackToLogsOnError
        resources:
          requests:
            cpu: 10m
            memory: 128Mi
        args:
        - node-agent
        - --node-root=/sockets
        - --folder-limit=20Gi
        securityContext:
          runAsUser: 0
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
            add:
            - DAC_OVERRIDE
          seccompProfile:
            type: RuntimeDefault
        volumeMounts:
        - name: sockets
          mountPath: /sockets
      volumes:
      - name: sockets
        hostPath:
          path: /var/lib/weightcache
          type: DirectoryOrCreate
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: weightcache-controller
  labels:
    app.kubernetes.io/component: controller
    app.kubernetes.io/instance: weightcache
    app.kubernetes.io/name: weightcache
    app.kubernetes.io/version: 0.1.0
  namespace: weightcache-system
spec:
  replicas: 1
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: weightcache
      app.kubernetes.io/instance: weightcache
      app.kubernetes.io/component: controller
  template:
    metadata:
      labels:
        app.kubernetes.io/name: weightcache
        app.kubernetes.io/instance: weightcache
        app.kubernetes.io/component: controller
    spec:
      serviceAccountName: weightcache-controller
      nodeSelector:
        kubernetes.io/os: linux
      topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
        matchLabelKeys:
        - pod-template-hash
        labelSelector:
          matchLabels:
            app.kubernetes.io/name: weightcache
            app.kubernetes.io/instance: weightcache
            app.kubernetes.io/component: controller
      initContainers:
      - name: make-key
        image: weightcache-operator:dev
        imagePullPolicy: IfNotPresent
        terminationMessagePolicy: FallbackToLogsOnError
        resources:
          requests:
            cpu: 50m
            memory: 160Mi
        args:
        - make-key
        - weightcache-system/weightcache-authority
        securityContext:
          runAsNonRoot: true
          runAsUser: 65532
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
          seccompProfile:
            type: RuntimeDefault
      containers:
      - name: controller
        image: weightcache-operator:dev
        imagePullPolicy: IfNotPresent
        terminationMessagePolicy: FallbackToLogsOnError
        resources:
          requests:
            cpu: 50m
            memory: 160Mi
        args:
        - controller
        - --image=$(OPERATOR_IMAGE)
        - --node-root=/var/lib/weightcache
        - --volume-owner=weightcache-controller
        - --lease=weightcache-system/weightcache-controller
        - --device-class=gpu.nvidia.com
        env:
        - name: POD_ID
          valueFrom:
            fieldRef:
              fieldPath: metadata.name
        - name: WEIGHTCACHE_AUTHORITY_KEY
          valueFrom:
            secretKeyRef:
              name: weightcache-authority
              key: key.pem
        - name: OPERATOR_IMAGE
          value: weightcache-operator:dev
        ports:
        - name: health
          containerPort: 8080
        - name: metrics
          containerPort: 8081
        securityContext:
          runAsNonRoot: true
          runAsUser: 65532
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
          seccompProfile:
            type: RuntimeDefault
        startupProbe:
          httpGet:
            port: 8080
            path: /healthz
          periodSeconds: 1
          timeoutSeconds: 5
          failureThreshold: 300
        livenessProbe:
          httpGet:
            port: 8080
            path: /healthz
          periodSeconds: 10
          timeoutSeconds: 10
          failureThreshold: 6
        readinessProbe:
          httpGet:
            port: 8080
            path: /healthz
          periodSeconds: 5
          timeoutSeconds: 10
          failureThreshold: 4
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: weightcache-webhook
  labels:
    app.kubernetes.io/component: webhook
    app.kubernetes.io/instance: weightcache
    app.kubernetes.io/name: weightcache
    app.kubernetes.io/version: 0.1.0
  namespace: weightcache-system
spec:
  replicas: 2
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: weightcache
      app.kubernetes.io/instance: weightcache
      app.kubernetes.io/component: webhook
  template:
    metadata:
      labels:
        app.kubernetes.io/name: weightcache
        app.kubernetes.io/instance: weightcache
        app.kubernetes.io/component: webhook
    spec:
      serviceAccountName: weightcache-webhook
      nodeSelector:
        kubernetes.io/os: linux
      topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
        matchLabelKeys:
        - pod-template-hash
        labelSelector:
          matchLabels:
            app.kubernetes.io/name: weightcache
            app.kubernetes.io/instance: weightcache
            app.kubernetes.io/component: webhook
      containers:
      - name: webhook
        image: weightcache-operator:dev
        imagePullPolicy: IfNotPresent
        terminationMessagePolicy: FallbackToLogsOnError
        resources:
          requests:
            cpu: 50m
            memory: 160Mi
        args:
        - webhook
        - --image=$(OPERATOR_IMAGE)
        - --tls-dir=/tls
        - --port=10250
        - --device-class=gpu.nvidia.com
        ports:
        - name: https
          containerPort: 10250
        - name: health
          containerPort: 8080
        - name: metrics
          containerPort: 8081
        securityContext:
          runAsNonRoot: true
          runAsUser: 65532
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
          seccompProfile:
            type: RuntimeDefault
        startupProbe:
          httpGet:
            port: 8080
            path: /healthz
          periodSeconds: 1
          timeoutSeconds: 5
          failureThreshold: 300
        livenessProbe:
          httpGet:
            port: 8080
            path: /healthz
          periodSeconds: 10
          timeoutSeconds: 10
          failureThreshold: 6
        readinessProbe:
          httpGet:
            port: 8080
            path: /healthz
          periodSeconds: 5
          timeoutSeconds: 10
          failureThreshold: 4
        lifecycle:
          preStop:
            sleep:
              seconds: 5
        volumeMounts:
        - name: tls
          mountPath: /tls
          readOnly: true
        env:
        - name: OPERATOR_IMAGE
          value: weightcache-operator:dev
      volumes:
      - name: tls
        secret:
          secretName: weightcache-webhook-tls
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: weightcache-webhook
  labels:
    app.kubernetes.io/component: webhook
    app.kubernetes.io/instance: weightcache
    app.kubernetes.io/name: weightcache
    app.kubernetes.io/version: 0.1.0
  annotations:
    cert-manager.io/inject-ca-from: weightcache-system/weightcache-webhook
webhooks:
- name: engines.weightcache.io
  admissionReviewVersions:
  - v1
  sideEffects: None
  reinvocationPolicy: Never
  failurePolicy: Fail
  clientConfig:
    service:
      name: weightcache-webhook
      namespace: weightcache-system
      path: /inject
  rules:
  - apiGroups:
    - ''
    apiVersions:
    - v1
    resources:
    - pods
    operations:
    - CREATE
    scope: Namespaced
  objectSelector:
    matchExpressions:
    - key: weightcache.io/cache
      operator: Exists
  namespaceSelector:
    matchExpressions:
    - key: kubernetes.io/metadata.name
      operator: NotIn
      values:
      - kube-system
      - weightcache-system
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: weightcache-controller
  labels:
    app.kubernetes.io/component: controller
    app.kubernetes.io/instance: weightcache
    app.kubernetes.io/name: weightcache
    app.kubernetes.io/version: 0.1.0
  namespace: weightcache-system
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: weightcache
      app.kubernetes.io/instance: weightcache
      app.kubernetes.io/component: controller
  policyTypes:
  - Ingress
  - Egress
  ingress:
  - ports:
    - protocol: TCP
      port: 8080
  - ports:
    - protocol: TCP
      port: 8081
  egress:
  - ports:
    - protocol: UDP
      port: 53
    - protocol: TCP
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: weightcache-node-agent
  labels:
    app.kubernetes.io/component: node-agent
    app.kubernetes.io/instance: weightcache
    app.kubernetes.io/name: weightcache
    app.kubernetes.io/version: 0.1.0
  namespace: weightcache-system
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: weightcache
      app.kubernetes.io/instance: weightcache
      app.kubernetes.io/component: node-agent
  policyTypes:
  - Ingress
  - Egress
  egress:
  - ports:
    - protocol: UDP
      port: 53
    - protocol: TCP
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: weightcache-webhook
  labels:
    app.kubernetes.io/component: webhook
    app.kubernetes.io/instance: weightcache
    app.kubernetes.io/name: weightcache
    app.kubernetes.io/version: 0.1.0
  namespace: weightcache-system
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: weightcache
      app.kubernetes.io/instance: weightcache
      app.kubernetes.io/component: webhook
  policyTypes:
  - Ingress
  - Egress
  ingress:
  - ports:
    - protocol: TCP
      port: 8080
    - protocol: TCP
      port: 10250
    - protocol: TCP
      port: 9443
  - ports:
    - protocol: TCP
      port: 8081
  egress:
  - ports:
    - protocol: UDP
      port: 53
    - protocol: TCP
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: weightcache-webhook
  labels:
    app.kubernetes.io/component: webhook
    app.kubernetes.io/instance: weightcache
    app.kubernetes.io/name: weightcache
    app.kubernetes.io/version: 0.1.0
  namespace: weightcache-system
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: weightcache
      app.kubernetes.io/instance: weightcache
      app.kubernetes.io/component: webhook
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/component: controller
    app.kubernetes.io/instance: weightcache
    app.kubernetes.io/name: weightcache
    app.kubernetes.io/version: 0.1.0
  name: weightcache-controller-lease
  namespace: weightcache-system
rules:
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  verbs:
  - create
- apiGroups:
  - ''
  resources:
  - secrets
  verbs:
  - create
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  resourceNames:
  - weightcache-controller
  verbs:
  - get
  - update
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/component: controller
    app.kubernetes.io/instance: weightcache
    app.kubernetes.io/name: weightcache
    app.kubernetes.io/version: 0.1.0
  name: weightcache-controller-lease
  namespace: weightcache-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: weightcache-controller-lease
subjects:
- kind: ServiceAccount
  name: weightcache-controller
  namespace: weightcache-system
---
apiVersion: v1
kind: Service
metadata:
  name: weightcache-webhook
  labels:
    app.kubernetes.io/component: webhook
    app.kubernetes.io/instance: weightcache
    app.kubernetes.io/name: weightcache
    app.kubernetes.io/version: 0.1.0
  namespace: weightcache-system
spec:
  selector:
    app.kubernetes.io/name: weightcache
    app.kubernetes.io/instance: weightcache
    app.kubernetes.io/component: webhook
  ports:
  - name: https
    port: 443
    targetPort: https
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: weightcache-controller
  labels:
    app.kubernetes.io/component: controller
    app.kubernetes.io/instance: weightcache
    app.kubernetes.io/name: weightcache
    app.kubernetes.io/version: 0.1.0
  namespace: weightcache-system
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: weightcache-node-agent
  labels:
    app.kubernetes.io/component: node-agent
    app.kubernetes.io/instance: weightcache
    app.kubernetes.io/name: weightcache
    app.kubernetes.io/version: 0.1.0
  namespace: weightcache-system
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: weightcache-webhook
  labels:
    app.kubernetes.io/component: webhook
    app.kubernetes.io/instance: weightcache
    app.kubernetes.io/name: weightcache
    app.kubernetes.io/version: 0.1.0
  namespace: weightcache-system
