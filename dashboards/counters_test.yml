# Each check is the sum of all that the rules have counted so far.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: a first value counts, before or after the first scrape
    interval: 1m
    input_series:
      - {series: 'runtrace_build_info{instance="a"}', values: 1x20}
      - {series: 'runtrace_tokens_total{instance="a"}', values: _x5 500x4 520x10}
      - {series: 'runtrace_build_info{instance="b"}', values: _x15 1x5}
      - {series: 'runtrace_tokens_total{instance="b"}', values: _x15 7x5}
    promql_expr_test:
      - {expr: &tokens 'sum(sum_over_time(runtrace:counter:gain{metric="tokens_total"}[1d]))', eval_time: 5m, exp_samples: [{labels: '{}', value: 500}]}
      - {expr: *tokens, eval_time: 12m, exp_samples: [{labels: '{}', value: 520}]}
      - {expr: *tokens, eval_time: 20m, exp_samples: [{labels: '{}', value: 527}]}

  - name: a restart and a gap in the scrapes count only what is new
    interval: 1m
    input_series:
      - {series: 'runtrace_build_info{instance="a"}', values: 1x4 stale _ 1x4 _x40 1x5}
      - {series: 'runtrace_tokens_total{instance="a"}', values: 500x4 stale _ 510x4 _x40 530x5}
    promql_expr_test:
      - {expr: *tokens, eval_time: 11m, exp_samples: [{labels: '{}', value: 510}]}
      - {expr: *tokens, eval_time: 57m, exp_samples: [{labels: '{}', value: 530}]}

  - name: after an outage of hours, counting goes on from the totals that are found
    interval: 1m
    input_series:
      - {series: 'runtrace_build_info{instance="a"}', values: 1x4 stale _x299 1x9}
      - {series: 'runtrace_tokens_total{instance="a"}', values: 500x4 stale _x299 500x4 503x4}
    promql_expr_test:
      - {expr: *tokens, eval_time: 307m, exp_samples: [{labels: '{}', value: 500}]}
      - {expr: *tokens, eval_time: 314m, exp_samples: [{labels: '{}', value: 503}]}

  - name: a pod keeps its totals at a new address, and with new labels
    interval: 1m
    input_series:
      - {series: 'runtrace_build_info{pod="p", instance="a", node="1"}', values: 1x9}
      - {series: 'runtrace_tokens_total{pod="p", instance="a", node="1"}', values: 500x9}
      - {series: 'runtrace_build_info{pod="p", instance="b", node="2"}', values: _x11 1x9}
      - {series: 'runtrace_tokens_total{pod="p", instance="b", node="2"}', values: _x11 540x9}
      - {series: 'runtrace_build_info{pod="q", instance="a"}', values: _x12 1x9}
      - {series: 'runtrace_tokens_total{pod="q", instance="a"}', values: _x12 2x9}
    promql_expr_test:
      - {expr: *tokens, eval_time: 10m, exp_samples: [{labels: '{}', value: 500}]}
      - {expr: *tokens, eval_time: 20m, exp_samples: [{labels: '{}', value: 542}]}

  - name: a sidecar with a new journal starts again
    interval: 1m
    input_series:
      - {series: 'runtrace_build_info{instance="a"}', values: 1x4 stale 1x5}
      - {series: 'runtrace_tokens_total{instance="a"}', values: 500x4 stale 30x5}
    promql_expr_test:
      - {expr: *tokens, eval_time: 10m, exp_samples: [{labels: '{}', value: 530}]}

  - name: a series that made way counts in full when it comes back
    interval: 1m
    input_series:
      - {series: 'runtrace_build_info{instance="a"}', values: 1x40}
      - {series: 'runtrace_tokens_total{instance="a"}', values: 500x19 stale _x9 600x10}
    promql_expr_test:
      - {expr: *tokens, eval_time: 25m, exp_samples: [{labels: '{}', value: 500}]}
      - {expr: *tokens, eval_time: 40m, exp_samples: [{labels: '{}', value: 1100}]}
