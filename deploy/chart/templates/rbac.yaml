{{- $isSelfManaged := eq .Values.tls.mode "self-managed" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: readylatch
  {{- include "readylatch.metadata" (list . "webhook") | nindent 2 }}
{{- if $isSelfManaged }}
---
# The webhook fills this. The right to create a Secret can't be limited to one name.
apiVersion: v1
kind: Secret
metadata:
  name: readylatch-ca
  {{- include "readylatch.metadata" (list . "webhook") | nindent 2 }}
type: Opaque
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: readylatch
  {{- include "readylatch.metadata" (list . "webhook") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [readylatch-ca], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: readylatch
  {{- include "readylatch.metadata" (list . "webhook") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: readylatch}
subjects:
  - {kind: ServiceAccount, name: readylatch, namespace: {{ quote .Release.Namespace }}}
{{- end }}
{{- if or $isSelfManaged .Values.readNamespaceRules (include "readylatch.hasController" .) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: readylatch
  labels:
    {{- include "readylatch.labels" (list . "webhook") | nindent 4 }}
rules:
  {{- if $isSelfManaged }}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [00-readylatch]
    verbs: [get, patch]
  {{- end }}
  {{- if .Values.readNamespaceRules }}
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [limitranges, resourcequotas, services], verbs: [list, watch]}
  - {apiGroups: [autoscaling], resources: [horizontalpodautoscalers], verbs: [list, watch]}
  - {apiGroups: [networking.k8s.io], resources: [ingresses, ingressclasses], verbs: [list, watch]}
  {{- end }}
  {{- if include "readylatch.hasController" . }}
  - {apiGroups: [""], resources: [services], resourceNames: [readylatch-controller], verbs: [list, watch]}
  {{- end }}
  {{- if include "readylatch.backsOut" . }}
  - {apiGroups: [readylatch.internal], resources: [probereports], verbs: [list, watch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: readylatch
  labels:
    {{- include "readylatch.labels" (list . "webhook") | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: readylatch}
subjects:
  - {kind: ServiceAccount, name: readylatch, namespace: {{ quote .Release.Namespace }}}
{{- end }}
