{{- $isSelfManaged := eq .Values.tls.mode "self-managed" }}
{{- if and .Values.hostNetwork (eq (int .Values.port) 10250) }}
{{- fail "with hostNetwork, set another port: the kubelet has 10250" }}
{{- end }}
{{- if eq (int .Values.port) (int .Values.healthPort) }}
{{- fail "port and healthPort have to differ" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: readylatch
  {{- include "readylatch.metadata" (list . "webhook") | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels:
      {{- include "readylatch.selector" "webhook" | nindent 6 }}
  strategy:
    type: RollingUpdate
    # On the host's network, a further pod may find no node with its ports free.
    rollingUpdate:
      maxSurge: {{ ternary 0 1 .Values.hostNetwork }}
      maxUnavailable: {{ ternary 1 0 .Values.hostNetwork }}
  template:
    metadata:
      labels:
        {{- include "readylatch.labels" (list . "webhook") | nindent 8 }}
      annotations: {{ include "readylatch.podAnnotations" (list . .Values.port) }}
    spec:
      serviceAccountName: readylatch
      automountServiceAccountToken: {{ or $isSelfManaged .Values.readNamespaceRules (ne "" (include "readylatch.hasController" .)) }}
      {{- include "readylatch.podSpec" . | nindent 6 }}
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      {{- end }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "readylatch.selector" "webhook" | nindent 14 }}
      containers:
        - name: webhook
          {{- include "readylatch.container" . | nindent 10 }}
          args:
            - webhook
            - --listen={{ .Values.port }}
            - --health-listen={{ .Values.healthPort }}
            - --log-level={{ .Values.logLevel }}
            {{- if $isSelfManaged }}
            - --ca-lifetime={{ .Values.tls.caLifetime }}
            {{- else }}
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            {{- end }}
            {{- if include "readylatch.hasController" . }}
            - --controller-service=readylatch-controller
            {{- end }}
            {{- include "readylatch.policy" . | trim | nindent 12 }}
          ports:
            - {name: https, containerPort: {{ .Values.port }}, protocol: TCP}
            - {name: health, containerPort: {{ .Values.healthPort }}, protocol: TCP}
          {{- include "readylatch.probes" . | nindent 10 }}
          resources: {{ toJson .Values.resources }}
          {{- if not $isSelfManaged }}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - name: tls
          secret:
            {{- if eq .Values.tls.mode "secret" }}
            secretName: {{ required "tls.mode=secret needs tls.secretName" .Values.tls.secretName | quote }}
            {{- else }}
            secretName: readylatch-tls
            {{- end }}
          {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: readylatch
  {{- include "readylatch.metadata" (list . "webhook") | nindent 2 }}
spec:
  selector:
    {{- include "readylatch.selector" "webhook" | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: https, protocol: TCP}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: readylatch
  {{- include "readylatch.metadata" (list . "webhook") | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "readylatch.selector" "webhook" | nindent 6 }}
