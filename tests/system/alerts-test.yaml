rule_files: [../../deploy/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'readylatch_starting_seconds{container="stuck"}', values: 0+60x40}
      - {series: 'readylatch_starting_seconds{container="slow"}', values: 0+60x10 0x30}
      - {series: 'readylatch_generation{container="looping"}', values: 1x10 2x3 3x3 4x30}
      - {series: 'readylatch_generation{container="once"}', values: 1x10 2x30}
      - {series: 'readylatch_refused_calls_total{call="hook",reason="bad_token"}', values: _x10 1x30}
      - {series: 'readylatch_refused_calls_total{call="hook",reason="forbidden"}', values: 0x18 1x30}
      - {series: 'readylatch_refused_calls_total{call="other",reason="unknown_route"}', values: 0+1x40}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 20m
        exp_samples:
          - {value: 1, labels: 'ALERTS{alertname="ReadylatchStuckStarting",alertstate="firing",severity="warning",container="stuck"}'}
          - {value: 1, labels: 'ALERTS{alertname="ReadylatchRestartLoop",alertstate="firing",severity="warning",container="looping"}'}
          - {value: 1, labels: 'ALERTS{alertname="ReadylatchHookRefused",alertstate="firing",severity="warning",call="hook",reason="bad_token"}'}
          - {value: 1, labels: 'ALERTS{alertname="ReadylatchHookRefused",alertstate="firing",severity="warning",call="hook",reason="forbidden"}'}
      - expr: ALERTS{alertname!="ReadylatchStuckStarting"}
        eval_time: 40m
        exp_samples: []
