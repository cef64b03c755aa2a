{{/* The names are fixed, because a cluster has one configuration named 00-readylatch. */}}
{{- define "readylatch.selector" -}}
app.kubernetes.io/name: readylatch
app.kubernetes.io/component: webhook
{{- end }}

{{- define "readylatch.labels" -}}
{{ include "readylatch.selector" . }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{- define "readylatch.metadata" -}}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "readylatch.labels" . | nindent 2 }}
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
{{- if $value }}
- {{ printf "--%s=%v" $name $value | replace "$" "$$" | toJson }}
{{- end }}
{{- end }}
{{- end }}
