{{/* The names are fixed, because a cluster has one configuration named 00-readylatch. It takes a component. */}}
{{- define "readylatch.selector" -}}
app.kubernetes.io/name: readylatch
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* These two take a list of the root and a component. */}}
{{- define "readylatch.labels" -}}
{{ include "readylatch.selector" (last .) }}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
{{- end }}

{{- define "readylatch.metadata" -}}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "readylatch.labels" . | nindent 2 }}
{{- end }}

{{/* Each is empty for no. With --reuse-values, Helm leaves out any value that is new in this chart. */}}
{{- define "readylatch.hasController" -}}
{{ if ne (toString (.Values.controller).enabled) "false" }}yes{{ end }}
{{- end }}

{{- define "readylatch.backsOut" -}}
{{ if ne (toString .Values.backOut) "false" }}{{ include "readylatch.hasController" . }}{{ end }}
{{- end }}

{{- define "readylatch.printsHookLogs" -}}
{{ if semverCompare ">=3.18.0-0" .Capabilities.HelmVersion.Version }}yes{{ end }}
{{- end }}

{{/* For a pod that Helm waits for. A mesh's proxy would keep it from ending. */}}
{{- define "readylatch.hookAnnotations" -}}
helm.sh/hook-output-log-policy: hook-failed
sidecar.istio.io/inject: "false"
linkerd.io/inject: disabled
consul.hashicorp.com/connect-inject: "false"
{{- end }}

{{/* The API server is in no mesh, and a sidecar may be in none. So a mesh's proxy must leave this port alone. */}}
{{- define "readylatch.podAnnotations" -}}
{{- $port := toString (last .) }}
{{- $ours := dict
  "traffic.sidecar.istio.io/excludeInboundPorts" $port
  "config.linkerd.io/skip-inbound-ports" $port
  "consul.hashicorp.com/transparent-proxy-exclude-inbound-ports" $port }}
{{- merge (dict) ((first .).Values.podAnnotations | default dict) $ours | toJson }}
{{- end }}

{{/* Why the API server may not reach the webhook. */}}
{{- define "readylatch.usualCauses" -}}
The usual causes:
- The webhook is not ready. See `kubectl -n {{ .Release.Namespace }} logs deployment/readylatch`.
- On EKS Fargate, port 10250 is the kubelet's. Set port=10260.
- A firewall, a security group or a NetworkPolicy keeps the API server from the webhook's port. Admit it.
- The webhook's namespace is in Istio's ambient mode, with strict mTLS. Take the namespace out of the mesh.
- The API server can't reach pods, as on EKS with an overlay network. Set hostNetwork=true, and other ports.
- The webhook's certificate is not from the CA that 00-readylatch names. Check the values under tls.
{{- end }}

{{/* What all our pods have in common. */}}
{{- define "readylatch.podSpec" -}}
enableServiceLinks: false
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
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "readylatch.container" -}}
image: {{ required "set image to the readylatch image that you have built" .Values.image | quote }}
command: [/usr/local/bin/kubectl-readylatch]
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{- define "readylatch.probes" -}}
readinessProbe:
  httpGet: {path: /readyz, port: health}
  periodSeconds: 2
  timeoutSeconds: 2
livenessProbe:
  httpGet: {path: /livez, port: health}
  timeoutSeconds: 5
{{- end }}

{{/* The flags that say what becomes of a pod. The webhook and the controller must agree on them. */}}
{{- define "readylatch.policy" -}}
- --namespace={{ .Release.Namespace }}
{{- if .Values.allowImageAnnotation }}
- --allow-image-annotation
{{- end }}
{{- if .Values.readNamespaceRules }}
- --read-namespace-rules
{{- end }}
{{- if include "readylatch.backsOut" . }}
- --back-out
{{- end }}
{{- range .Values.excludeNamespaces }}
- --exclude-namespace={{ . }}
{{- end }}
{{- range .Values.sidecarPullSecrets }}
- --pull-secret={{ . }}
{{- end }}
{{- include "readylatch.defaults" . }}
{{- end }}

{{/* A flag for each default that is set. The kubelet would expand $(NAME), so each $ is doubled. */}}
{{- define "readylatch.defaults" -}}
{{- $defaults := deepCopy .Values.defaults }}
{{- $_ := set $defaults "image" ($defaults.image | default .Values.image) }}
{{- /* An older API server would refuse every pod that has a native sidecar. */}}
{{- if semverCompare "<1.29.0-0" .Capabilities.KubeVersion.Version }}
{{- $_ := set $defaults "layout" ($defaults.layout | default "classic") }}
{{- end }}
{{- range $name, $value := $defaults }}
{{- if kindIs "slice" $value }}
{{- $value = and $value (eq $name "on-kill" | ternary (toJson $value) (join "," $value)) }}
{{- end }}
{{- if or $value (kindIs "bool" $value) }}
- {{ printf "--%s=%v" $name $value | replace "$" "$$" | toJson }}
{{- end }}
{{- end }}
{{- end }}
