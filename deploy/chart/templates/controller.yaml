{{- if include "readylatch.hasController" . }}
{{- $controller := list . "controller" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: readylatch-controller
  {{- include "readylatch.metadata" $controller | nindent 2 }}
spec:
  # Two would each hear only some of the failing replicas, and would delete pods twice as fast.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "readylatch.selector" "controller" | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "readylatch.labels" $controller | nindent 8 }}
      annotations: {{ include "readylatch.podAnnotations" (list . 8080) }}
    spec:
      serviceAccountName: readylatch-controller
      {{- include "readylatch.podSpec" . | nindent 6 }}
      containers:
        - name: controller
          {{- include "readylatch.container" . | nindent 10 }}
          args:
            - controller
            - --log-level={{ .Values.logLevel }}
            {{- include "readylatch.policy" . | trim | nindent 12 }}
          ports:
            - {name: health, containerPort: 8080, protocol: TCP}
          {{- include "readylatch.probes" . | nindent 10 }}
          resources: {{ toJson ((.Values.controller).resources | default .Values.resources) }}
---
# Sidecars with the hold on peers call this.
apiVersion: v1
kind: Service
metadata:
  name: readylatch-controller
  {{- include "readylatch.metadata" $controller | nindent 2 }}
spec:
  selector:
    {{- include "readylatch.selector" "controller" | nindent 4 }}
  ports:
    - {name: http, port: 80, targetPort: health, protocol: TCP}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: readylatch-controller
  {{- include "readylatch.metadata" $controller | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: readylatch-controller
  labels:
    {{- include "readylatch.labels" $controller | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch{{ if include "readylatch.backsOut" . }}, delete{{ end }}]}
  - {apiGroups: [""], resources: [events], verbs: [list, watch, create]}
  - {apiGroups: [readylatch.internal], resources: [probereports], verbs: [get, list, watch, create, update, delete]}
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  # To know whether a pod would be replaced, and whether a refused one had been injected.
  - {apiGroups: [apps], resources: [replicasets, statefulsets, daemonsets], verbs: [get]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get]}
  - {apiGroups: [""], resources: [replicationcontrollers, namespaces], verbs: [get]}
  {{- if .Values.readNamespaceRules }}
  - {apiGroups: [""], resources: [namespaces, limitranges, resourcequotas, services], verbs: [list, watch]}
  - {apiGroups: [autoscaling], resources: [horizontalpodautoscalers], verbs: [list, watch]}
  - {apiGroups: [networking.k8s.io], resources: [ingresses, ingressclasses], verbs: [list, watch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: readylatch-controller
  labels:
    {{- include "readylatch.labels" $controller | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: readylatch-controller}
subjects:
  - {kind: ServiceAccount, name: readylatch-controller, namespace: {{ quote .Release.Namespace }}}
{{- end }}
