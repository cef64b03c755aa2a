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
        - {name: Restarts, type: integer, jsonPath: .status.restartCount}
        - {name: Last, type: date, jsonPath: ".status.restarts[0].at"}
        - {name: Cause, type: string, jsonPath: ".status.restarts[0].cause"}
        - {name: Sidecar, type: string, jsonPath: ".status.marks[0].state"}
        - {name: Because, type: string, jsonPath: ".status.marks[0].message"}
      schema:
        openAPIV3Schema:
          type: object
          description: What readylatch's controller has found out about one workload. To delete it ends a back-out, and loses its history.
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
                  description: The revisions of the workload that may be unable to start with the sidecar, the newest first.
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
                        enum: [testing, backed_out, withdrawn, reported, lapsed]
                        description: >-
                          With testing, new pods of this revision get no sidecar, as a trial. With backed_out, such a pod
                          has become Ready. With withdrawn, it has not started either, and new pods get the sidecar.
                          With reported, backOut is off, so there is no trial. With lapsed, its time is over.
                      cause:
                        type: string
                        enum: [pod_refused, image_not_pulled, sidecar_failing, hook_not_run, port_unreachable]
                      message: {type: string, maxLength: 500}
                      at: {type: string, format: date-time}
                      repeats:
                        type: integer
                        format: int32
                        minimum: 0
                        description: How many back-outs of this revision have lapsed before. Each doubles the 15 minutes that one lasts, up to a day.
                      refusedToo: {type: boolean, description: "The cluster has refused a pod without the sidecar too, during the refusal in the message."}
                      hasHelped: {type: boolean, description: "It is withdrawn for the sake of one pod, after the trial had helped another."}
                      unusedSince: {type: string, format: date-time, description: Since when no new pod has depended on it.}
                {{- range $list, $what := dict "restarts" "restarts" "ended" "evictions, and the failures that no restart followed," }}
                {{ $list }}:
                  type: array
                  description: The {{ $what }} of the last 7 days, the newest first. Equal ones are one entry with a count.
                  items:
                    type: object
                    required: [container, firstAt, at, count, cause, message]
                    properties:
                      pod: {type: string, description: It is left out of an entry that is about several pods.}
                      container: {type: string}
                      node: {type: string}
                      image: {type: string}
                      firstAt: {type: string, format: date-time}
                      at: {type: string, format: date-time}
                      count: {type: integer, minimum: 0}
                      times: {type: array, items: {type: integer, minimum: 0}, description: "Those of the newest few, in seconds since 1970."}
                      cause: {type: string, enum: [liveness, startup, oom_killed, exited, hook_failed, start_failed, stopped, evicted, unknown]}
                      exitCode: {type: integer, format: int32}
                      message: {type: string, maxLength: 500}
                      together:
                        type: object
                        description: Liveness restarted half of the replicas or more within two minutes.
                        required: [restarted, replicas]
                        properties:
                          restarted: {type: integer, minimum: 0}
                          replicas: {type: integer, minimum: 0}
                      facts:
                        type: object
                        description: What `readylatch advise` goes by.
                        properties:
                          stage: {type: string, enum: [booting, booted, healthy]}
                          symptom: {type: string, enum: [refused, not_found, unavailable, bad_answer, timed_out, hung, throttled]}
                          limit: {type: string, enum: [startup-deadline, stall-timeout, enforce-if-idle]}
                          hadBooted: {type: boolean}
                          probes: {type: string, description: A hash of the container's probes.}
                          revision: {type: string, description: "A hash of its image, command, arguments and variables."}
                          resourceLimit: {type: integer, minimum: 0, description: In thousandths of a byte or of a core.}
                {{- end }}
                restartCount: {type: integer, minimum: 0}
                boots:
                  type: array
                  description: How long recent boots took, the newest first.
                  items:
                    type: object
                    required: [pod, container, at, seconds, isSlow, probes]
                    properties:
                      pod: {type: string}
                      container: {type: string}
                      at: {type: string, format: date-time}
                      seconds: {type: integer, minimum: 0}
                      isSlow: {type: boolean, description: It used over 70% of the time that its probes allow.}
                      needsLatch: {type: boolean, description: It took longer than the app's own probes allow.}
                      stuckOn:
                        type: string
                        enum: [refused, not_found]
                        description: It had not ended after 10 minutes, and this is how its readiness check failed.
                      probes: {type: string}
                      revision: {type: string}
                spared:
                  type: array
                  description: For each recent hold on peers, how many replicas got well with no restart.
                  items:
                    type: object
                    required: [container, firstAt, at, count]
                    properties:
                      container: {type: string}
                      firstAt: {type: string, format: date-time}
                      at: {type: string, format: date-time}
                      count: {type: integer, minimum: 0}
                counted:
                  type: object
                  description: The restartCount up to which each container has been recorded, by a hash of its pod's UID and its name.
                  x-kubernetes-map-type: atomic
                  additionalProperties: {type: integer, minimum: 0}
                overflowedAt: {type: string, format: date-time, description: When `counted` last had no room for every container.}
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
