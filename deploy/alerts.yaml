# Prometheus alert rules. They expect the jobs and labels that podmonitor.yaml gives.
groups:
  - name: readylatch
    rules:
      - alert: ReadylatchStuckStarting
        expr: readylatch_starting_seconds > 15 * 60
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.container }} in {{ $labels.namespace }}/{{ $labels.pod }} has not been ready in the 15 minutes since it started"
          description: "`readylatch status -n {{ $labels.namespace }} {{ $labels.pod }}` says what it is waiting for."

      # A series begins with its first restart, which `increase` would miss, so a new one counts with its whole value.
      # The last part is for a namespace that no controller records. A sidecar sees each restart, but not its exit code,
      # so that comes from kube-state-metrics. An app that a probe has killed may exit with 0 too.
      - alert: ReadylatchRestartLoop
        expr: |
          sum by (namespace, workload, container) (
            (readylatch_controller_restarts_total{clean_exit="false", cause!="stopped"}
             unless readylatch_controller_restarts_total offset 20m)
            or increase(readylatch_controller_restarts_total{clean_exit="false", cause!="stopped"}[20m])
          ) > 2.5
          or (
            changes(readylatch_generation[20m]) >= 3
            unless on (namespace) last_over_time(readylatch_controller_restarts_total[20m])
            unless on (namespace, pod, container) (
              kube_pod_container_status_last_terminated_reason{reason="Completed"} == 1
              unless on (namespace, pod, container) increase(readylatch_verdicts_total{probe!="readiness", status="fail"}[20m]) > 0
            )
          )
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.container }} of {{ or $labels.workload $labels.pod }} in {{ $labels.namespace }} has restarted 3 times or more in 20 minutes"
          description: "`readylatch {{ if $labels.workload }}history{{ else }}status{{ end }} -n {{ $labels.namespace }} {{ or $labels.workload $labels.pod }}` says why."

      # One outage holds many pods, so there is one alert for a namespace.
      - alert: ReadylatchLivenessHeld
        expr: count by (namespace, hold) (readylatch_hold_remaining_seconds{hold=~"dependency_down|peers_failing|busy|recovering"})
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "Liveness is held as {{ $labels.hold }} for {{ $value }} containers in {{ $labels.namespace }}"
          description: "`readylatch status -n {{ $labels.namespace }}` says why, and how much time is left. After that, an app that still fails is restarted."

      - alert: ReadylatchPauseForgotten
        expr: readylatch_pause_remaining_seconds > 0 or readylatch_drain_remaining_seconds > 0
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.container }} in {{ $labels.namespace }}/{{ $labels.pod }} has been paused or drained for an hour"
          description: "`readylatch status -n {{ $labels.namespace }} {{ $labels.pod }}` says which, and `readylatch resume -n {{ $labels.namespace }} {{ $labels.pod }}` ends both."

      # The second part catches the usual case: a hook refused before the pod's first scrape.
      - alert: ReadylatchHookRefused
        expr: |
          increase(readylatch_refused_calls_total{call="hook"}[15m]) > 0
          or (readylatch_refused_calls_total{call="hook"} > 0
              unless readylatch_refused_calls_total offset 15m)
        labels:
          severity: warning
        annotations:
          summary: "A postStart call to {{ $labels.namespace }}/{{ $labels.pod }} was refused ({{ $labels.reason }})"
          description: "The app's next boot may not be protected. The sidecar's log names the caller."

      # Of the causes of a warning, those that are left out here were asked for.
      - alert: ReadylatchCheckHasNoResult
        expr: |
          rate(readylatch_verdicts_total{
            status="warn", cause!~"starting|paused|not_configured|dependency_down|recovering|busy|peers_failing|observing"
          }[5m]) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The {{ $labels.probe }} check of {{ $labels.container }} in {{ $labels.namespace }}/{{ $labels.pod }} gives no result ({{ $labels.cause }})"
          description: "The probe passes although the app has not been found healthy. `readylatch status -n {{ $labels.namespace }} {{ $labels.pod }}` says why."

      - alert: ReadylatchSidecarDown
        expr: up{job="readylatch"} == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "The sidecar of {{ $labels.namespace }}/{{ $labels.pod }} does not answer"
          description: "The pod is unready, and its app may be restarted. `readylatch status -n {{ $labels.namespace }} {{ $labels.pod }}` says whether the sidecar runs. If it does, look for a NetworkPolicy that keeps Prometheus out."

      # A pod that has gone leaves no `up` of 0, so the first part looks back a day. It stays silent in a cluster that
      # has no webhook. `or on ()` keeps only the first part that has a result.
      - alert: ReadylatchWebhookDown
        expr: |
          label_replace(
            count(last_over_time(up{job="readylatch-webhook"}[1d])) unless count(readylatch_webhook_ready == 1),
            "reason", "no_replica_ready", "", "")
          or on () label_replace(
            min(readylatch_webhook_certificate_expiry_timestamp_seconds) - time() < 7 * 24 * 3600,
            "reason", "certificate_expires_within_a_week", "", "")
          or on () sum by (reason) (
            increase(readylatch_webhook_skipped_total{reason=~"bad_settings|would_be_refused|bad_request|error"}[15m])
          ) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "New pods get no readylatch sidecar, or soon won't ({{ $labels.reason }})"
          description: "The webhook's log says why. `readylatch status -A` names the pods that were missed."

      - alert: ReadylatchBackedOut
        expr: max by (namespace, workload, state, cause) (readylatch_controller_back_outs{state=~"backed_out|reported"}) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.workload }} in {{ $labels.namespace }} may be unable to start with the sidecar ({{ $labels.cause }})"
          description: "`kubectl -n {{ $labels.namespace }} get probereports` says why. In the state backed_out, a pod without the sidecar has become Ready, and new pods have their native probes for now."

      # As for the webhook, this looks back a day.
      - alert: ReadylatchControllerDown
        expr: |
          (count(last_over_time(up{job="readylatch-controller"}[1d])) unless count(readylatch_controller_ready == 1))
          or sum(rate(readylatch_controller_errors_total[2m])) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The readylatch controller does not answer, or its calls to the API server keep failing"
          description: "Restarts may go unrecorded, the hold on peers may not act, and a workload that can't start with the sidecar may stay stuck. The controller's log says why."
