{{- define "weightcache.rules.controller.cluster" }}
- {apiGroups: [""], resources: [persistentvolumes], verbs: [list, watch, create, delete]}
- {apiGroups: [""], resources: [nodes], verbs: [get, list]}
- {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list]}
{{- include "weightcache.rules.gpuRoutes" . }}
# This role owns the socket volumes, so that they go with the release.
- apiGroups: [rbac.authorization.k8s.io]
  resources: [clusterroles]
  resourceNames: [{{ include "weightcache.name" (list . "controller") }}]
  verbs: [get]
{{- end }}

{{- define "weightcache.rules.controller.namespaced" }}
- {apiGroups: [weightcache.io], resources: [weightcaches], verbs: [get, list, watch, create, delete]}
- {apiGroups: [weightcache.io], resources: [weightcaches/status], verbs: [update]}
- {apiGroups: [""], resources: [pods], verbs: [list, watch, create, patch, delete]}
- {apiGroups: [""], resources: [pods/status, pods/resize], verbs: [patch]}
- {apiGroups: [""], resources: [pods/eviction, events, secrets], verbs: [create]}
- {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch, create, patch]}
- {apiGroups: [""], resources: [namespaces], verbs: [get]}
- {apiGroups: [""], resources: [resourcequotas], verbs: [list]}
- {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [list, create, delete]}
- {apiGroups: [resource.k8s.io], resources: [resourceclaimtemplates], verbs: [create]}
- {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [create, delete]}
{{- if .Values.networkPolicy.enabled }}
- {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list, create, delete]}
{{- end }}
# A patch restarts a workload whose cache has changed.
- {apiGroups: [apps], resources: [deployments, statefulsets], verbs: [get, patch]}
- {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [get, patch]}
{{- end }}

{{- define "weightcache.rules.controller.lease" }}
# RBAC cannot limit a create to one name.
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
- {apiGroups: [""], resources: [secrets], verbs: [create]}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [{{ include "weightcache.name" (list . "controller") }}]
  verbs: [get, update]
{{- end }}

{{- define "weightcache.rules.gpuRoutes" }}
- apiGroups: [resource.k8s.io]
  resources: [deviceclasses]
  resourceNames: [{{ quote .Values.gpu.deviceClass }}]
  verbs: [get]
- {apiGroups: [nvidia.com], resources: [clusterpolicies], verbs: [list]}
- {apiGroups: [node.k8s.io], resources: [runtimeclasses], resourceNames: [nvidia-cdi], verbs: [get]}
{{- end }}

{{- define "weightcache.rules.webhook.namespaced" }}
- {apiGroups: [weightcache.io], resources: [weightcaches], verbs: [get, list, watch]}
- {apiGroups: [resource.k8s.io], resources: [resourceclaimtemplates], verbs: [get]}
{{- end }}

{{- define "weightcache.rules.nodeAgent" }}
- {apiGroups: [""], resources: [persistentvolumes], verbs: [list, watch]}
{{- if include "weightcache.onOpenShift" . }}
# No narrower one of the built-in constraints allows its host folder, capability and SELinux type together.
- apiGroups: [security.openshift.io]
  resources: [securitycontextconstraints]
  resourceNames: [privileged]
  verbs: [use]
{{- end }}
{{- end }}

{{- include "weightcache.account" (list . "controller" (dict
  "cluster" (include "weightcache.rules.controller.cluster" .)
  "namespaced" (include "weightcache.rules.controller.namespaced" .))) }}
{{- include "weightcache.grant" (list . "controller" (dict
  "rules" (include "weightcache.rules.controller.lease" .)
  "namespace" .Release.Namespace
  "suffix" "lease")) }}
{{- include "weightcache.account" (list . "webhook" (dict
  "cluster" (include "weightcache.rules.gpuRoutes" .)
  "namespaced" (include "weightcache.rules.webhook.namespaced" .))) }}
{{- include "weightcache.account" (list . "node-agent" (dict
  "cluster" (include "weightcache.rules.nodeAgent" .))) }}
