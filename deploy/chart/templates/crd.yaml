{{- if include "readylatch.hasController" . }}
# This is a template, and not in crds/, so that Helm upgrades it and an uninstall removes it.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: probereports.readylatch.internal
  labels:
    {{- include "readylatch.labels" (list . "controller") | nindent 4 }}
spec:
  group: readylatch.internal
  scope: Namespaced
  names: {kind: ProbeReport, listKind: ProbeReportList, plural: probereports, singular: probereport}
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Workload, type: string, jsonPath: .spec.workload}
        - {name: State, type: string, jsonPath: ".status.marks[0].state"}
        - {name: Cause, type: string, jsonPath: ".status.marks[0].cause"}
        - {name: Since, type: date, jsonPath: ".status.marks[0].at"}
        - {name: Message, type: string, jsonPath: ".status.marks[0].message"}
      schema:
        openAPIV3Schema:
          type: object
          description: What readylatch's controller has found out about one workload. Delete it to end a back-out.
          properties:
            spec:
              type: object
              properties:
                workload: {type: string, description: "The workload, such as deployment/shop."}
            status:
              type: object
              properties:
                marks:
                  type: array
                  description: The revisions of the workload that could not start with the sidecar, the newest first.
                  maxItems: 8
                  items:
                    type: object
                    required: [revision, state, cause, message, at]
                    properties:
                      revision:
                        type: string
                        maxLength: 64
                        description: A hash of the pod template and of readylatch's settings for it.
                      state:
                        type: string
                        enum: [backed_out, reported, withdrawn]
                        description: >-
                          With backed_out, new pods of this revision get no sidecar. With reported, they would get none
                          if backOut were on. With withdrawn, pods without the sidecar were refused too.
                      cause:
                        type: string
                        enum: [pod_refused, image_not_pulled, sidecar_failing, hook_not_run, port_unreachable]
                      message: {type: string, maxLength: 500}
                      at: {type: string, format: date-time}
{{- range $role, $verbs := dict "view" "get, list, watch" "edit" "delete" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: readylatch-{{ $role }}
  labels:
    {{- include "readylatch.labels" (list $ "controller") | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - {apiGroups: [readylatch.internal], resources: [probereports], verbs: [{{ $verbs }}]}
{{- end }}
{{- end }}
