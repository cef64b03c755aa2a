{{- $excluded := concat (list "kube-system" .Release.Namespace) .Values.excludeNamespaces | uniq }}
{{- $annotations := deepCopy .Values.configurationAnnotations }}
{{- if eq .Values.tls.mode "cert-manager" }}
{{- $_ := set $annotations "cert-manager.io/inject-ca-from" (printf "%s/readylatch-tls" .Release.Namespace) }}
{{- end }}
# Configurations are called in the order of their names, and this one has to come before a mesh's.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: 00-readylatch
  labels:
    {{- include "readylatch.labels" . | nindent 4 }}
  {{- with $annotations }}
  annotations: {{ toJson . }}
  {{- end }}
webhooks:
  {{- /* The selectors of the two have no pod in common. */}}
  {{- range $by := list "namespace" "pod" }}
  - name: by-{{ $by }}.inject.readylatch
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: {{ toJson $excluded }}}
        - {key: readylatch/inject, operator: {{ ternary "In" "NotIn" (eq $by "namespace") }}, values: ["true"]}
    objectSelector:
      matchExpressions:
        {{- if eq $by "namespace" }}
        - {key: readylatch/inject, operator: NotIn, values: ["false"]}
        {{- else }}
        - {key: readylatch/inject, operator: In, values: ["true"]}
        {{- end }}
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods], scope: Namespaced}
    clientConfig:
      service: {name: readylatch, namespace: {{ quote $.Release.Namespace }}, path: /mutate, port: 443}
      {{- /* In the other modes this field is someone else's, so an upgrade or a sync leaves it alone. */}}
      {{- if eq $.Values.tls.mode "secret" }}
      caBundle: {{ required "tls.mode=secret needs tls.caBundle" $.Values.tls.caBundle | b64enc }}
      {{- end }}
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    matchPolicy: Equivalent
    reinvocationPolicy: Never
    sideEffects: None
    timeoutSeconds: 5
  {{- end }}
