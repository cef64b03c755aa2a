{{- /*
The schema refuses the usual mistakes, but only the webhook's own parser knows them all. So before Helm
changes anything, this pod gives it the values that are not the chart's. It is left out if there are
none, and for a Helm that would not print its verdict.
*/}}
{{- $hasOwnLifetime := and (eq .Values.tls.mode "self-managed") (ne .Values.tls.caLifetime "365d") }}
{{- if and (include "readylatch.printsHookLogs" .) (or $hasOwnLifetime (compact (values .Values.defaults))) }}
apiVersion: v1
kind: Pod
metadata:
  # A pod can't be changed, so `helm template | kubectl apply` needs a new name for new values.
  name: readylatch-check-{{ list .Chart.Version .Values | toJson | sha256sum | trunc 8 }}
  {{- include "readylatch.metadata" (list . "check") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
    {{- include "readylatch.hookAnnotations" . | nindent 4 }}
spec:
  restartPolicy: Never
  activeDeadlineSeconds: 120
  automountServiceAccountToken: false
  {{- include "readylatch.podSpec" . | nindent 2 }}
  containers:
    - name: check
      {{- include "readylatch.container" . | nindent 6 }}
      args:
        - webhook
        - --check
        {{- if $hasOwnLifetime }}
        - --ca-lifetime={{ .Values.tls.caLifetime }}
        {{- end }}
        {{- include "readylatch.policy" . | trim | nindent 8 }}
      resources: {{ toJson .Values.resources }}
{{- end }}
