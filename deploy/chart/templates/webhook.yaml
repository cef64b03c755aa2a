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
  {{- include "readylatch.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels:
      {{- include "readylatch.selector" . | nindent 6 }}
  strategy:
    type: RollingUpdate
    # On the host's network, a further pod may find no node with its ports free.
    rollingUpdate:
      maxSurge: {{ ternary 0 1 .Values.hostNetwork }}
      maxUnavailable: {{ ternary 1 0 .Values.hostNetwork }}
  template:
    metadata:
      labels:
        {{- include "readylatch.labels" . | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: readylatch
      automountServiceAccountToken: {{ or $isSelfManaged .Values.readNamespaceRules }}
      enableServiceLinks: false
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.nodeSelector }}
      nodeSelector: {{ toJson . }}
      {{- end }}
      {{- with .Values.tolerations }}
      tolerations: {{ toJson . }}
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "readylatch.selector" . | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: webhook
          image: {{ required "set image to the readylatch image that you have built" .Values.image | quote }}
          command: [/usr/local/bin/kubectl-readylatch]
          args:
            - webhook
            - --namespace={{ .Release.Namespace }}
            - --listen={{ .Values.port }}
            - --health-listen={{ .Values.healthPort }}
            - --log-level={{ .Values.logLevel }}
            {{- if $isSelfManaged }}
            - --ca-lifetime={{ .Values.tls.caLifetime }}
            {{- else }}
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            {{- end }}
            {{- if .Values.allowImageAnnotation }}
            - --allow-image-annotation
            {{- end }}
            {{- if .Values.readNamespaceRules }}
            - --read-namespace-rules
            {{- end }}
            {{- range .Values.excludeNamespaces }}
            - --exclude-namespace={{ . }}
            {{- end }}
            {{- range .Values.sidecarPullSecrets }}
            - --pull-secret={{ . }}
            {{- end }}
            {{- include "readylatch.defaults" . | trim | nindent 12 }}
          ports:
            - {name: https, containerPort: {{ .Values.port }}, protocol: TCP}
            - {name: health, containerPort: {{ .Values.healthPort }}, protocol: TCP}
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /livez, port: health}
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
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
  {{- include "readylatch.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "readylatch.selector" . | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: https, protocol: TCP}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: readylatch
  {{- include "readylatch.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "readylatch.selector" . | nindent 6 }}
