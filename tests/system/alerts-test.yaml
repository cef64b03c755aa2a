# Each test has the series that must fire an alert beside those that must not.
rule_files: [../../deploy/alerts.yaml]
tests:
  - name: boots, restarts and hooks
    input_series:
      - {series: 'readylatch_starting_seconds{container="stuck"}', values: 0+60x40}
      - {series: 'readylatch_starting_seconds{container="slow"}', values: 0+60x10 0x30}
      - {series: 'readylatch_generation{container="looping"}', values: 1x10 2x3 3x3 4x30}
      - {series: 'readylatch_generation{container="once"}', values: 1x10 2x30}
      - {series: 'readylatch_refused_calls_total{call="hook",reason="bad_token"}', values: _x10 1x30}
      - {series: 'readylatch_refused_calls_total{call="hook",reason="forbidden"}', values: 0x18 1x30}
      - {series: 'readylatch_refused_calls_total{call="other",reason="unknown_route"}', values: 0+1x40}
    interval: 1m
    promql_expr_test:
      - expr: &firing count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {value: 1, labels: '{alertname="ReadylatchStuckStarting",container="stuck"}'}
          - {value: 1, labels: '{alertname="ReadylatchRestartLoop",container="looping"}'}
          - {value: 1, labels: '{alertname="ReadylatchHookRefused",call="hook",reason="bad_token"}'}
          - {value: 1, labels: '{alertname="ReadylatchHookRefused",call="hook",reason="forbidden"}'}
      - {expr: 'ALERTS{alertname!="ReadylatchStuckStarting"}', eval_time: 41m, exp_samples: []}

  - name: a forgotten pause or drain
    interval: 1m
    input_series:
      - {series: 'readylatch_pause_remaining_seconds{namespace="prod",pod="shop-1",container="app"}', values: 86400-60x70}
      - {series: 'readylatch_pause_remaining_seconds{pod="resumed"}', values: 86400-60x50 0x20}
      - {series: 'readylatch_drain_remaining_seconds{pod="forgotten"}', values: 86400-60x70}
      - {series: 'readylatch_drain_remaining_seconds{pod="recent"}', values: 0x30 86400-60x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 45m, exp_samples: []}
      - expr: *firing
        eval_time: 65m
        exp_samples:
          - {value: 1, labels: '{alertname="ReadylatchPauseForgotten",namespace="prod",pod="shop-1",container="app"}'}
          - {value: 1, labels: '{alertname="ReadylatchPauseForgotten",pod="forgotten"}'}

  - name: all replicas are held in an outage
    interval: 1m
    input_series:
      - {series: 'readylatch_hold_remaining_seconds{namespace="prod",pod="a",hold="peers_failing"}', values: 600-60x5 stale}
      - {series: 'readylatch_hold_remaining_seconds{namespace="prod",pod="b",hold="peers_failing"}', values: 600-60x5 stale}
      - {series: 'readylatch_hold_remaining_seconds{hold="starting"}', values: 10x10}
      - {series: 'readylatch_hold_remaining_seconds{hold="paused"}', values: 600-60x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples: [{value: 1, labels: '{alertname="ReadylatchLivenessHeld",namespace="prod",hold="peers_failing"}'}]
      - {expr: *firing, eval_time: 7m, exp_samples: []}
    alert_rule_test:
      - alertname: ReadylatchLivenessHeld
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: prod, hold: peers_failing}
            exp_annotations:
              summary: Liveness is held as peers_failing for 2 containers in prod
              description: "`readylatch status -n prod` says why, and how much time is left. After that, an app that still fails is restarted."

  - name: checks with no result
    interval: 1m
    input_series:
      - {series: 'readylatch_verdicts_total{status="warn",cause="sidecar_error"}', values: 0+6x20}
      - {series: 'readylatch_verdicts_total{status="warn",cause="resident_lost"}', values: 0+6x20}
      - {series: 'readylatch_verdicts_total{status="warn",cause="bad_response"}', values: 0x5 1x15}
      - {series: 'readylatch_verdicts_total{status="warn",cause="starting"}', values: 0+6x20}
      - {series: 'readylatch_verdicts_total{status="warn",cause="busy"}', values: 0+6x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 18m
        exp_samples:
          - {value: 1, labels: '{alertname="ReadylatchCheckHasNoResult",status="warn",cause="sidecar_error"}'}
          - {value: 1, labels: '{alertname="ReadylatchCheckHasNoResult",status="warn",cause="resident_lost"}'}

  - name: a dead sidecar, in a cluster with no webhook
    interval: 1m
    input_series:
      - {series: 'up{job="readylatch",pod="dead"}', values: 1x5 0x10}
      - {series: 'up{job="readylatch",pod="restarting"}', values: 1x9 0 1x5}
      - {series: 'up{job="other"}', values: 0x15}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: [{value: 1, labels: '{alertname="ReadylatchSidecarDown",job="readylatch",pod="dead"}'}]

  - name: the webhook's replicas fail, and then go
    interval: 1m
    input_series:
      - {series: 'up{job="readylatch-webhook",pod="a"}', values: 0x30 stale}
      - {series: 'up{job="readylatch-webhook",pod="b"}', values: 1x29 stale}
      - {series: 'readylatch_webhook_ready{pod="b"}', values: 1x20 0x9 stale}
      - {series: 'readylatch_webhook_certificate_expiry_timestamp_seconds{pod="b"}', values: 9000000x20 0x9 stale}
    promql_expr_test:
      - {expr: *firing, eval_time: 20m, exp_samples: []}
      - {expr: *firing, eval_time: 28m, exp_samples: [{value: 1, labels: '{alertname="ReadylatchWebhookDown",reason="no_replica_ready"}'}]}
      - {expr: *firing, eval_time: 3h, exp_samples: [{value: 1, labels: '{alertname="ReadylatchWebhookDown",reason="no_replica_ready"}'}]}

  - name: the webhook's certificate, and pods that it skips
    interval: 1m
    input_series:
      - {series: 'readylatch_webhook_certificate_expiry_timestamp_seconds{pod="soon"}', values: 500000x20 9000000x20}
      - {series: 'readylatch_webhook_certificate_expiry_timestamp_seconds{pod="good"}', values: 0 9000000x40}
      - {series: 'readylatch_webhook_skipped_total{reason="bad_settings"}', values: 0x30 1x10}
      - {series: 'readylatch_webhook_skipped_total{reason="no_probes"}', values: 0+1x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 18m
        exp_samples:
          - {value: 1, labels: '{alertname="ReadylatchWebhookDown",reason="certificate_expires_within_a_week"}'}
      - {expr: *firing, eval_time: 25m, exp_samples: []}
      - {expr: *firing, eval_time: 38m, exp_samples: [{value: 1, labels: '{alertname="ReadylatchWebhookDown",reason="bad_settings"}'}]}

  - name: a back-out, and a controller that fails and then loses its watch
    interval: 1m
    input_series:
      - {series: 'readylatch_controller_back_outs{workload="a",state="backed_out",pod="c"}', values: 1x20 stale}
      - {series: 'readylatch_controller_back_outs{workload="b",state="withdrawn"}', values: 1x20}
      - {series: 'readylatch_controller_back_outs{workload="c",state="testing"}', values: 1x20}
      - {series: 'readylatch_controller_errors_total', values: 0+6x20 120x20}
      - {series: 'up{job="readylatch-controller"}', values: 1x40}
      - {series: 'readylatch_controller_ready', values: 1x30 0x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 18m
        exp_samples:
          - {value: 1, labels: '{alertname="ReadylatchBackedOut",workload="a",state="backed_out"}'}
          - {value: 1, labels: '{alertname="ReadylatchControllerDown"}'}
      - {expr: *firing, eval_time: 29m, exp_samples: []}
      - {expr: *firing, eval_time: 39m, exp_samples: [{value: 1, labels: '{alertname="ReadylatchControllerDown"}'}]}

  - name: a crash loop raises one alert, whatever its causes, and a clean exit raises none
    interval: 1m
    input_series:
      - {series: 'readylatch_generation{namespace="excluded",pod="b-1",container="app"}', values: 1x25 2 3 4x35}
      - {series: 'readylatch_verdicts_total{namespace="excluded",pod="b-1",container="app",probe="liveness",status="fail"}', values: 0x25 3 6 9x35}
      - {series: 'kube_pod_container_status_last_terminated_reason{namespace="excluded",pod="b-1",container="app",reason="Completed"}', values: _x25 1x35}
      - {series: 'readylatch_generation{namespace="excluded",pod="clean-1",container="app"}', values: 1x25 2 3 4x35}
      - {series: 'kube_pod_container_status_last_terminated_reason{namespace="excluded",pod="clean-1",container="app",reason="Completed"}', values: _x25 1x35}
      - {series: 'readylatch_controller_restarts_total{namespace="prod",workload="deployment/a",container="app",cause="liveness",clean_exit="false"}', values: _x25 2x40}
      - {series: 'readylatch_controller_restarts_total{namespace="prod",workload="deployment/a",container="app",cause="oom_killed",clean_exit="false"}', values: 9x25 10x40}
      - {series: 'readylatch_generation{namespace="prod",pod="a-1",container="app"}', values: 1x25 2 3 4x35}
      - {series: 'readylatch_controller_restarts_total{workload="once",cause="startup",clean_exit="false"}', values: 9x25 10x40}
      - {series: 'readylatch_controller_restarts_total{workload="clean",cause="exited",clean_exit="true"}', values: 0+1x60}
      - {series: 'readylatch_controller_restarts_total{workload="rebooted",cause="stopped",clean_exit="false"}', values: _x25 9x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 24m, exp_samples: []}
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {value: 1, labels: '{alertname="ReadylatchRestartLoop",namespace="prod",workload="deployment/a",container="app"}'}
          - {value: 1, labels: '{alertname="ReadylatchRestartLoop",namespace="excluded",pod="b-1",container="app"}'}
      - {expr: *firing, eval_time: 50m, exp_samples: []}
    alert_rule_test:
      - alertname: ReadylatchRestartLoop
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: prod, workload: deployment/a, container: app}
            exp_annotations:
              summary: app of deployment/a in prod has restarted 3 times or more in 20 minutes
              description: "`readylatch history -n prod deployment/a` says why."
          - exp_labels: {severity: warning, namespace: excluded, pod: b-1, container: app}
            exp_annotations:
              summary: app of b-1 in excluded has restarted 3 times or more in 20 minutes
              description: "`readylatch status -n excluded b-1` says why."
