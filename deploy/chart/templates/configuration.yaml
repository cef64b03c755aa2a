{{- $excluded := concat (list "kube-system" .Release.Namespace) .Values.excludeNamespaces | uniq }}
{{- /* Without this, AKS adds to our namespaceSelector, and Helm 4 then refuses to upgrade or roll back. */}}
{{- $annotations := merge (deepCopy .Values.configurationAnnotations) (dict "admissions.enforcer/disabled" "true") }}
{{- if eq .Values.tls.mode "cert-manager" }}
{{- $_ := set $annotations "cert-manager.io/inject-ca-from" (printf "%s/readylatch-tls" .Release.Namespace) }}
{{- end }}
# Configurations are called in the order of their names, and this one has to come before a mesh's.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: 00-readylatch
  labels:
    {{- include "readylatch.labels" (list . "webhook") | nindent 4 }}
  annotations: {{ toJson $annotations }}
webhooks:
  {{- /* The selectors of the three have no pod in common. */}}
  {{- range $by := list "namespace" "pod" "test" }}
  - name: by-{{ $by }}.inject.readylatch
    namespaceSelector:
      matchExpressions:
        {{- if eq $by "test" }}
        - {key: kubernetes.io/metadata.name, operator: In, values: [{{ quote $.Release.Namespace }}]}
        {{- else }}
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: {{ toJson $excluded }}}
        - {key: readylatch/inject, operator: {{ ternary "In" "NotIn" (eq $by "namespace") }}, values: ["true"]}
        {{- end }}
    objectSelector:
      matchExpressions:
        {{- if eq $by "namespace" }}
        - {key: readylatch/inject, operator: NotIn, values: ["false"]}
        {{- else }}
        - {key: readylatch/{{ ternary "inject" "self-test" (eq $by "pod") }}, operator: In, values: ["true"]}
        {{- end }}
    # An update matters only if it changes the spec, as a second apply of a bare pod does.
    rules:
      - {operations: [CREATE, UPDATE], apiGroups: [""], apiVersions: [v1], resources: [pods], scope: Namespaced}
    {{- if semverCompare ">=1.30.0-0" $.Capabilities.KubeVersion.Version }}
    matchConditions:
      - {name: spec-is-new, expression: "request.operation == 'CREATE' || object.spec != oldObject.spec"}
    {{- end }}
    clientConfig:
      service: {name: readylatch, namespace: {{ quote $.Release.Namespace }}, path: /mutate, port: 443}
      {{- /* In the other modes this field is someone else's, so an upgrade or a sync leaves it alone. */}}
      {{- if eq $.Values.tls.mode "secret" }}
      caBundle: {{ required "tls.mode=secret needs tls.caBundle" $.Values.tls.caBundle | b64enc }}
      {{- end }}
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    matchPolicy: Equivalent
    reinvocationPolicy: IfNeeded
    sideEffects: None
    timeoutSeconds: 5
  {{- end }}
