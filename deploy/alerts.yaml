# Prometheus alert rules. They assume that each pod's port 7311 is scraped with honor_labels, or
# else our `container` label arrives as `exported_container`.
groups:
  - name: readylatch
    rules:
      - alert: ReadylatchStuckStarting
        expr: readylatch_starting_seconds > 15 * 60
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.container }} has not been ready in the 15 minutes since it started"
          description: "`readylatch status` in the sidecar says what it is waiting for."

      - alert: ReadylatchRestartLoop
        expr: changes(readylatch_generation[15m]) >= 3
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.container }} has restarted 3 times or more in 15 minutes"
          description: "`readylatch status` in the sidecar says why each run ended."

      # The second part catches the usual case: a hook refused before the pod's first scrape.
      - alert: ReadylatchHookRefused
        expr: |
          increase(readylatch_refused_calls_total{call="hook"}[15m]) > 0
          or (readylatch_refused_calls_total{call="hook"} > 0
              unless readylatch_refused_calls_total offset 15m)
        labels:
          severity: warning
        annotations:
          summary: "A postStart call was refused ({{ $labels.reason }})"
          description: "The app's next boot may not be protected. The sidecar's log names the caller."
