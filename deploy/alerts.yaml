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

      - alert: ReadylatchRestartLoop
        expr: changes(readylatch_generation[15m]) >= 3
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.container }} in {{ $labels.namespace }}/{{ $labels.pod }} has restarted 3 times or more in 15 minutes"
          description: "`readylatch status -n {{ $labels.namespace }} {{ $labels.pod }}` says why it was last restarted."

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

      - alert: ReadylatchPauseForgotten
        expr: readylatch_pause_remaining_seconds > 0
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.container }} in {{ $labels.namespace }}/{{ $labels.pod }} has been paused for an hour, and is not restarted if it hangs"
          description: "`readylatch status -n {{ $labels.namespace }} {{ $labels.pod }}` says who asked, and `readylatch resume -n {{ $labels.namespace }} {{ $labels.pod }}` ends any pause and any drain."

      - alert: ReadylatchDrainForgotten
        expr: readylatch_drain_remaining_seconds > 0
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.container }} in {{ $labels.namespace }}/{{ $labels.pod }} has been drained for an hour, and gets no traffic"
          description: "`readylatch status -n {{ $labels.namespace }} {{ $labels.pod }}` says who asked, and `readylatch resume -n {{ $labels.namespace }} {{ $labels.pod }}` ends any pause and any drain."

      # A pause is meant to end, and a boot with a short stall timeout is always near its end.
      - alert: ReadylatchHoldEnding
        expr: readylatch_hold_remaining_seconds{hold!~"starting|paused"} < 3 * 60
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.container }} in {{ $labels.namespace }}/{{ $labels.pod }} is held as {{ $labels.hold }} for less than 3 more minutes"
          description: "`readylatch status -n {{ $labels.namespace }} {{ $labels.pod }}` says why. The app is then restarted, unless liveness is only observed. If that would not help, pause it."

      # An app that is starting is expected to fail readiness, and so is one that is drained.
      - alert: ReadylatchProbeFailing
        expr: |
          sum without (status, cause) (rate(readylatch_verdicts_total{status="fail", cause!="draining"}[5m]))
          / sum without (status, cause) (rate(readylatch_verdicts_total[5m])) > 0.5
          and ignoring (probe) readylatch_latched == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.container }} in {{ $labels.namespace }}/{{ $labels.pod }} fails most of its {{ $labels.probe }} probes"
          description: "`readylatch status -n {{ $labels.namespace }} {{ $labels.pod }}` has the app's own words."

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

  - name: readylatch-webhook
    rules:
      # A pod that has gone leaves no `up` of 0, so this looks back a day. It stays silent in a
      # cluster that has no webhook.
      - alert: ReadylatchWebhookDown
        expr: |
          count(last_over_time(up{job="readylatch-webhook"}[1d]))
          unless count(readylatch_webhook_ready == 1)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "No replica of the readylatch webhook is ready"
          description: "New pods get no sidecar. Once it is back, `readylatch status -A` names those that were missed."

      - alert: ReadylatchWebhookCertificateExpiring
        expr: readylatch_webhook_certificate_expiry_timestamp_seconds - time() < 7 * 24 * 3600
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The certificate of {{ $labels.namespace }}/{{ $labels.pod }} is missing, or expires within a week"
          description: "Without one, new pods get no sidecar. The webhook's log says why it has not been renewed."

      - alert: ReadylatchWebhookSkipsPods
        expr: |
          sum by (reason) (increase(readylatch_webhook_skipped_total{
            reason=~"bad_settings|would_be_refused|bad_request|error"
          }[15m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "The readylatch webhook has left pods without the sidecar ({{ $labels.reason }})"
          description: "`readylatch status -A` names them, with the reason."

  - name: readylatch-controller
    rules:
      # A series begins with its first restart, which `increase` would miss. So in these three, one that
      # is new counts with its whole value.
      - alert: ReadylatchProbesKeepKilling
        expr: |
          sum by (namespace, workload, container, cause) (
            (readylatch_controller_restarts_total{cause=~"liveness|startup"}
             unless readylatch_controller_restarts_total offset 15m)
            or increase(readylatch_controller_restarts_total{cause=~"liveness|startup"}[15m])
          ) > 2.5
        labels:
          severity: warning
        annotations:
          summary: "The {{ $labels.cause }} probe has restarted {{ $labels.container }} of {{ $labels.workload }} in {{ $labels.namespace }} 3 times or more in 15 minutes"
          description: "`readylatch history -n {{ $labels.namespace }} {{ $labels.workload }}` says why, and `readylatch advise -n {{ $labels.namespace }} {{ $labels.workload }}` says what to change."

      - alert: ReadylatchContainerKeepsEnding
        expr: |
          sum by (namespace, workload, container, cause) (
            (readylatch_controller_restarts_total{cause=~"exited|hook_failed|start_failed|unknown"}
             unless readylatch_controller_restarts_total offset 15m)
            or increase(readylatch_controller_restarts_total{cause=~"exited|hook_failed|start_failed|unknown"}[15m])
          ) > 2.5
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.container }} of {{ $labels.workload }} in {{ $labels.namespace }} has ended 3 times or more in 15 minutes ({{ $labels.cause }})"
          description: "No probe is known to have killed it. `readylatch history -n {{ $labels.namespace }} {{ $labels.workload }}` has the exit codes."

      - alert: ReadylatchOutOfMemory
        expr: |
          sum by (namespace, workload, container, cause) (
            (readylatch_controller_restarts_total{cause="oom_killed"}
             unless readylatch_controller_restarts_total offset 15m)
            or increase(readylatch_controller_restarts_total{cause="oom_killed"}[15m])
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.container }} of {{ $labels.workload }} in {{ $labels.namespace }} was OOMKilled"
          description: "`readylatch advise -n {{ $labels.namespace }} {{ $labels.workload }}` gives the limit that it met."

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
          count(last_over_time(up{job="readylatch-controller"}[1d]))
          unless count(readylatch_controller_ready == 1)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The readylatch controller does not answer, or can't watch the cluster"
          description: "Restarts are not recorded, the hold on peers does not act, and a workload that can't start with the sidecar stays stuck. The controller's log says why."

      - alert: ReadylatchControllerFailing
        expr: rate(readylatch_controller_errors_total[5m]) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The readylatch controller's calls to the API server keep failing"
          description: "A restart may not have been recorded, or a back-out carried out. The controller's log has the API server's answers."
