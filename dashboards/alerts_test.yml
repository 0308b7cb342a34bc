# Each check lists every alert that fires at that moment, so it also shows the others quiet.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: a drop alerts, and clears once losses stop
    interval: 1m
    input_series:
      - series: 'up{job="runtrace", instance="a"}'
        values: 1x120
      - series: 'runtrace_last_loss_timestamp_seconds{job="runtrace", instance="a", service="shop", outcome="dropped", stage="plugin", reason="queue_full"}'
        values: 0x9 570x50
    promql_expr_test:
      - {expr: &firing 'count by (alertname) (ALERTS{alertstate="firing"})', eval_time: 9m, exp_samples: []}
      - {expr: *firing, eval_time: 10m, exp_samples: [{labels: '{alertname="RunTraceExportsDropped"}', value: 1}]}
      - {expr: *firing, eval_time: 24m, exp_samples: [{labels: '{alertname="RunTraceExportsDropped"}', value: 1}]}
      - {expr: *firing, eval_time: 26m, exp_samples: []}

  - name: a drop from before the first scrape alerts
    interval: 1m
    input_series:
      - series: 'up{job="runtrace", instance="a"}'
        values: 1x120
      - series: 'runtrace_last_loss_timestamp_seconds{job="runtrace", instance="a", service="shop", outcome="dropped", stage="plugin", reason="queue_full"}'
        values: _x60 60x60
    promql_expr_test:
      - {expr: *firing, eval_time: 59m, exp_samples: []}
      - {expr: *firing, eval_time: 60m, exp_samples: [{labels: '{alertname="RunTraceExportsDropped"}', value: 1}]}
      - {expr: *firing, eval_time: 74m, exp_samples: [{labels: '{alertname="RunTraceExportsDropped"}', value: 1}]}
      - {expr: *firing, eval_time: 76m, exp_samples: []}

  - name: a drop just before a restart alerts, and a later restart does not repeat it
    interval: 1m
    input_series:
      - series: 'up{job="runtrace", instance="a"}'
        values: 1x120
      - series: 'runtrace_last_loss_timestamp_seconds{job="runtrace", instance="a", service="shop", outcome="dropped", stage="plugin", reason="queue_full"}'
        values: 0x9 stale _ 590x17 stale _x9 590x40
    promql_expr_test:
      - {expr: *firing, eval_time: 12m, exp_samples: [{labels: '{alertname="RunTraceExportsDropped"}', value: 1}]}
      - {expr: *firing, eval_time: 28m, exp_samples: []}
      - {expr: *firing, eval_time: 41m, exp_samples: []}
      - {expr: *firing, eval_time: 50m, exp_samples: []}
      - {expr: *firing, eval_time: 70m, exp_samples: []}

  - name: failures and evictions alert under their own names
    interval: 1m
    input_series:
      - series: 'up{job="runtrace", instance="a"}'
        values: 1x120
      - series: 'runtrace_last_loss_timestamp_seconds{job="runtrace", instance="a", service="shop", outcome="failed", stage="sidecar", reason="backend_rejected"}'
        values: 0x4 290x60
      - series: 'runtrace_last_loss_timestamp_seconds{job="runtrace", instance="a", service="shop", outcome="evicted", stage="sidecar", reason="disk_full"}'
        values: 0x29 1790x40
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - {expr: *firing, eval_time: 6m, exp_samples: [{labels: '{alertname="RunTraceExportsFailed"}', value: 1}]}
      - {expr: *firing, eval_time: 31m, exp_samples: [{labels: '{alertname="RunTraceFailedExportsEvicted"}', value: 1}]}
      - {expr: *firing, eval_time: 50m, exp_samples: []}

  - name: a backlog that ages
    interval: 1m
    input_series:
      - series: 'up{job="runtrace", instance="a"}'
        values: 1x120
      - series: 'runtrace_oldest_pending_age_seconds{job="runtrace", instance="a"}'
        values: 0+60x15 0x10
    promql_expr_test:
      - {expr: *firing, eval_time: 5m, exp_samples: []}
      - {expr: *firing, eval_time: 12m, exp_samples: [{labels: '{alertname="RunTraceBacklogAging"}', value: 1}]}
      - {expr: *firing, eval_time: 17m, exp_samples: []}

  - name: a journal near its limit
    interval: 1m
    input_series:
      - series: 'up{job="runtrace", instance="a"}'
        values: 1x120
      - series: 'runtrace_journal_undelivered_bytes{job="runtrace", instance="a"}'
        values: 0+10x10 0x10
      - series: 'runtrace_journal_capacity_bytes{job="runtrace", instance="a"}'
        values: 100x20
      - series: 'runtrace_journal_bytes{job="runtrace", instance="a"}'
        values: 100x20
    promql_expr_test:
      - {expr: *firing, eval_time: 8m, exp_samples: []}
      - {expr: *firing, eval_time: 10m, exp_samples: [{labels: '{alertname="RunTraceJournalNearLimit"}', value: 1}]}
      - {expr: *firing, eval_time: 12m, exp_samples: []}

  - name: a journal that cannot be written
    interval: 1m
    input_series:
      - series: 'up{job="runtrace", instance="a"}'
        values: 1x120
      - series: 'runtrace_journal_writable{job="runtrace", instance="a"}'
        values: 1x4 0x5 1x10
    promql_expr_test:
      - {expr: *firing, eval_time: 5m, exp_samples: []}
      - {expr: *firing, eval_time: 9m, exp_samples: [{labels: '{alertname="RunTraceJournalUnwritable"}', value: 1}]}
      - {expr: *firing, eval_time: 14m, exp_samples: []}

  - name: a sidecar that is down or gone, but not one that restarts
    interval: 1m
    input_series:
      - series: 'up{job="runtrace", instance="a"}'
        values: 1x4 0 0 1x3 0x5 1x2 stale
    promql_expr_test:
      - {expr: *firing, eval_time: 6m, exp_samples: []}
      - {expr: *firing, eval_time: 15m, exp_samples: [{labels: '{alertname="RunTraceSidecarDown"}', value: 1}]}
      - {expr: *firing, eval_time: 18m, exp_samples: []}
      - {expr: *firing, eval_time: 25m, exp_samples: [{labels: '{alertname="RunTraceSidecarDown"}', value: 1}]}

  - name: a long-running service goes silent
    interval: 1m
    input_series:
      - series: 'up{job="runtrace", instance="a"}'
        values: 1x120
      - series: 'runtrace_plugin_last_heartbeat_timestamp_seconds{job="runtrace", instance="a", service="shop"}'
        values: 0+60x20 1200x9 1860+60x5
      - series: 'runtrace_plugin_uptime_seconds{job="runtrace", instance="a", service="shop"}'
        values: 0+60x20 1200x9 0+60x5
    promql_expr_test:
      - {expr: *firing, eval_time: 20m, exp_samples: []}
      - {expr: *firing, eval_time: 28m, exp_samples: [{labels: '{alertname="RunTracePluginsSilent"}', value: 1}]}
      - {expr: *firing, eval_time: 32m, exp_samples: []}

  - name: a script that ended, a closed tab and a rolling restart are not silence
    interval: 1m
    input_series:
      - series: 'up{job="runtrace", instance="a"}'
        values: 1x120
      - series: 'runtrace_plugin_last_heartbeat_timestamp_seconds{job="runtrace", instance="a", service="script"}'
        values: 0+60x2 120x40
      - series: 'runtrace_plugin_uptime_seconds{job="runtrace", instance="a", service="script"}'
        values: 0+60x2 120x40
      - series: 'runtrace_plugin_last_heartbeat_timestamp_seconds{job="runtrace", instance="a", service="tab-or-goodbye"}'
        values: 0+60x20 1200x20
      - series: 'runtrace_plugin_uptime_seconds{job="runtrace", instance="a", service="tab-or-goodbye"}'
        values: 0x40
      - series: 'runtrace_plugin_last_heartbeat_timestamp_seconds{job="runtrace", instance="a", service="shop"}'
        values: 0+60x20 1200x20
      - series: 'runtrace_plugin_uptime_seconds{job="runtrace", instance="a", service="shop"}'
        values: 0+60x20 1200x20
      - series: 'runtrace_plugin_last_heartbeat_timestamp_seconds{job="runtrace", instance="b", service="shop"}'
        values: _x21 1260+60x20
      - series: 'runtrace_plugin_uptime_seconds{job="runtrace", instance="b", service="shop"}'
        values: _x21 0+60x20
    promql_expr_test:
      - {expr: *firing, eval_time: 15m, exp_samples: []}
      - {expr: *firing, eval_time: 30m, exp_samples: []}
      - {expr: *firing, eval_time: 40m, exp_samples: []}

  - name: a high share of failed runs, but not one failure among few
    interval: 1m
    input_series:
      - series: 'runtrace_build_info{job="runtrace", instance="a"}'
        values: 1x120
      - series: 'up{job="runtrace", instance="a"}'
        values: 1x120
      - series: 'runtrace_runs_total{job="runtrace", instance="a", service="shop", name="agent", status="completed"}'
        values: 0+10x80
      - series: 'runtrace_runs_total{job="runtrace", instance="a", service="shop", name="agent", status="failed"}'
        values: 0+1x20 20+10x15 170x45
      - series: 'runtrace_runs_total{job="runtrace", instance="a", service="shop", name="rare", status="failed"}'
        values: 0x5 1x75
      - series: 'runtrace_runs_total{job="runtrace", instance="a", service="shop", name="rare", status="completed"}'
        values: 0x80
    promql_expr_test:
      - {expr: *firing, eval_time: 20m, exp_samples: []}
      - {expr: *firing, eval_time: 35m, exp_samples: [{labels: '{alertname="RunTraceRunsFailing"}', value: 1}]}
      - {expr: *firing, eval_time: 60m, exp_samples: []}

  - name: the first exceeded context budget
    interval: 1m
    input_series:
      - series: 'up{job="runtrace", instance="a"}'
        values: 1x120
      - series: 'runtrace_last_run_code_timestamp_seconds{job="runtrace", instance="a", service="shop", name="agent", code="CONTEXT_BUDGET_EXCEEDED"}'
        values: _x10 590x30
      - series: 'runtrace_last_run_code_timestamp_seconds{job="runtrace", instance="a", service="shop", name="other", code="TimeoutError"}'
        values: 0+60x40
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - {expr: *firing, eval_time: 10m, exp_samples: [{labels: '{alertname="RunTraceContextBudgetExceeded"}', value: 1}]}
      - {expr: *firing, eval_time: 26m, exp_samples: []}

  - name: an idle system that restarts cleanly is quiet
    interval: 1m
    input_series:
      - series: 'up{job="runtrace", instance="a"}'
        values: 1x9 0 1x30
      - series: 'runtrace_last_loss_timestamp_seconds{job="runtrace", instance="a", service="shop", outcome="dropped", stage="plugin", reason="queue_full"}'
        values: 0x9 stale 0x30
      - series: 'runtrace_oldest_pending_age_seconds{job="runtrace", instance="a"}'
        values: 0x9 stale 0x30
      - series: 'runtrace_runs_total{job="runtrace", instance="a", service="shop", name="agent", status="completed"}'
        values: 50x9 stale
      - series: 'runtrace_runs_total{job="runtrace", instance="a", service="shop", name="agent", status="failed"}'
        values: 5x9 stale
      - series: 'runtrace_plugin_last_heartbeat_timestamp_seconds{job="runtrace", instance="a", service="shop"}'
        values: 0+60x9 stale 660+60x30
      - series: 'runtrace_plugin_uptime_seconds{job="runtrace", instance="a", service="shop"}'
        values: 9000+60x9 stale 9660+60x30
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - {expr: *firing, eval_time: 14m, exp_samples: []}
      - {expr: *firing, eval_time: 40m, exp_samples: []}

  - name: 50 failures from before the first scrape, and not again after an outage
    interval: 1m
    input_series:
      - series: 'up{job="runtrace", instance="a"}'
        values: 1x120
      - series: 'runtrace_build_info{job="runtrace", instance="a"}'
        values: _x4 1x20 stale _x29 1x40
      - series: 'runtrace_runs_total{job="runtrace", instance="a", service="shop", name="agent", status="failed"}'
        values: _x4 50x20 stale _x29 50x40
    promql_expr_test:
      - {expr: *firing, eval_time: 8m, exp_samples: []}
      - {expr: *firing, eval_time: 10m, exp_samples: [{labels: '{alertname="RunTraceRunsFailing"}', value: 1}]}
      - {expr: *firing, eval_time: 21m, exp_samples: []}
      - {expr: *firing, eval_time: 62m, exp_samples: []}

  - name: a backend that fails, also for changing causes, but not for a moment
    interval: 1m
    input_series:
      - series: 'up{job="runtrace", instance="a"}'
        values: 1x120
      - series: 'runtrace_backend_failing{job="runtrace", instance="a", cause="unauthorized"}'
        values: 0x4 1 0x3 1x4 0 1 0x10
      - series: 'runtrace_backend_failing{job="runtrace", instance="a", cause="busy"}'
        values: 0x14 1 0x11
    promql_expr_test:
      - {expr: *firing, eval_time: 5m, exp_samples: []}
      - {expr: *firing, eval_time: 7m, exp_samples: []}
      - {expr: *firing, eval_time: 11m, exp_samples: []}
      - {expr: *firing, eval_time: 12m, exp_samples: [{labels: '{alertname="RunTraceBackendFailing"}', value: 1}]}
      - {expr: *firing, eval_time: 15m, exp_samples: [{labels: '{alertname="RunTraceBackendFailing"}', value: 1}]}
      - {expr: *firing, eval_time: 16m, exp_samples: [{labels: '{alertname="RunTraceBackendFailing"}', value: 1}]}
      - {expr: *firing, eval_time: 17m, exp_samples: []}
      - expr: count by (cause) (ALERTS{alertname="RunTraceBackendFailing"})
        eval_time: 12m
        exp_samples: [{labels: '{cause="unauthorized"}', value: 1}]

  - name: runs that are set aside are no backlog, but others behind them are
    interval: 1m
    input_series:
      - series: 'up{job="runtrace", instance="a"}'
        values: 1x120
      - series: 'runtrace_spans_set_aside{job="runtrace", instance="a"}'
        values: 20x50 0x5
      - series: 'runtrace_oldest_pending_age_seconds{job="runtrace", instance="a"}'
        values: 0+60x50 0x5
      - series: 'runtrace_spans_pending{job="runtrace", instance="a"}'
        values: 25x30 125+100x19 0x5
      - series: 'runtrace_spans_exported_total{job="runtrace", instance="a"}'
        values: 0+100x30 3000x25
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - {expr: *firing, eval_time: 25m, exp_samples: [{labels: '{alertname="RunTraceRunsSetAside"}', value: 1}]}
      - {expr: *firing, eval_time: 45m, exp_samples: [{labels: '{alertname="RunTraceRunsSetAside"}', value: 1}, {labels: '{alertname="RunTraceBacklogAging"}', value: 1}]}
      - {expr: *firing, eval_time: 52m, exp_samples: []}

  - name: a damaged journal
    interval: 1m
    input_series:
      - series: 'up{job="runtrace", instance="a"}'
        values: 1x120
      - series: 'runtrace_last_journal_damage_timestamp_seconds{job="runtrace", instance="a"}'
        values: 0x9 stale 630x40
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - {expr: *firing, eval_time: 11m, exp_samples: [{labels: '{alertname="RunTraceJournalDamaged"}', value: 1}]}
      - {expr: *firing, eval_time: 28m, exp_samples: []}

  - name: a spool that stays unusable, but not one that fills for a moment
    interval: 1m
    input_series:
      - series: 'up{job="runtrace", instance="a"}'
        values: 1x120
      - series: 'runtrace_plugin_spool_failing{job="runtrace", instance="a", service="shop"}'
        values: 0x4 1 0x4 2x9 0x5
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - {expr: *firing, eval_time: 17m, exp_samples: [{labels: '{alertname="RunTraceSpoolFailing"}', value: 1}]}
      - {expr: *firing, eval_time: 24m, exp_samples: []}

  - name: a host that is lost, before or after the first scrape
    interval: 1m
    input_series:
      - series: 'up{job="runtrace", instance="a"}'
        values: 1x120
      - series: 'runtrace_last_host_loss_timestamp_seconds{job="runtrace", instance="a", service="shop"}'
        values: 0x9 570x80
      - series: 'runtrace_last_host_loss_timestamp_seconds{job="runtrace", instance="a", service="late"}'
        values: _x60 60x30
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - {expr: *firing, eval_time: 10m, exp_samples: [{labels: '{alertname="RunTraceRunsLostWithHost"}', value: 1}]}
      - {expr: *firing, eval_time: 27m, exp_samples: []}
      - {expr: *firing, eval_time: 60m, exp_samples: [{labels: '{alertname="RunTraceRunsLostWithHost"}', value: 1}]}
      - {expr: *firing, eval_time: 77m, exp_samples: []}

  - name: a run that hangs in one span, but not a long run that moves on
    interval: 1m
    input_series:
      - series: 'up{job="runtrace", instance="a"}'
        values: 1x120
      - series: 'runtrace_open_span_age_seconds{job="runtrace", instance="a", service="shop", name="stuck"}'
        values: 0+60x30 stale
      - series: 'runtrace_open_span_age_seconds{job="runtrace", instance="a", service="shop", name="busy"}'
        values: 120x40
      - series: 'runtrace_open_run_age_seconds{job="runtrace", instance="a", service="shop", name="busy"}'
        values: 9000+60x40
    promql_expr_test:
      - {expr: *firing, eval_time: 15m, exp_samples: []}
      - {expr: *firing, eval_time: 19m, exp_samples: [{labels: '{alertname="RunTraceSpanOpenTooLong"}', value: 1}]}
      - {expr: *firing, eval_time: 32m, exp_samples: []}

  - name: under another job, a loss alerts, and not again when its pod gets a new address
    interval: 1m
    input_series:
      - series: 'up{job="pods", pod="agent-0", instance="a", runtrace="sidecar"}'
        values: 1x39 stale
      - series: 'runtrace_last_loss_timestamp_seconds{job="pods", pod="agent-0", instance="a", service="shop", outcome="dropped", stage="plugin", reason="queue_full"}'
        values: 0x9 570x29 stale
      - series: 'up{job="pods", pod="agent-0", instance="b", runtrace="sidecar"}'
        values: _x41 1x30
      - series: 'runtrace_last_loss_timestamp_seconds{job="pods", pod="agent-0", instance="b", service="shop", outcome="dropped", stage="plugin", reason="queue_full"}'
        values: _x41 570x30
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - {expr: *firing, eval_time: 10m, exp_samples: [{labels: '{alertname="RunTraceExportsDropped"}', value: 1}]}
      - {expr: *firing, eval_time: 30m, exp_samples: []}
      - {expr: *firing, eval_time: 45m, exp_samples: []}

  - name: under another job, a sidecar that never starts or has answered is down, but no other pod
    interval: 1m
    input_series:
      - series: 'up{job="pods", pod="agent-0", instance="a", runtrace="sidecar"}'
        values: 0x9 1x60
      - series: 'up{job="pods", pod="unlabelled", instance="b"}'
        values: 1x19 0x50
      - series: 'runtrace_build_info{job="pods", pod="unlabelled", instance="b"}'
        values: 1x19 stale
      - series: 'up{job="pods", pod="database", instance="c"}'
        values: 0x70
    promql_expr_test:
      - {expr: *firing, eval_time: 5m, exp_samples: [{labels: '{alertname="RunTraceSidecarDown"}', value: 1}]}
      - {expr: *firing, eval_time: 15m, exp_samples: []}
      - {expr: *firing, eval_time: 60m, exp_samples: [{labels: '{alertname="RunTraceSidecarDown"}', value: 1}]}

  - name: the gateway's first drop, a later one, and one after a restart, but not another Collector's
    interval: 1m
    input_series:
      - series: 'up{job="runtrace", instance="a"}'
        values: 1x120
      - series: 'otelcol_exporter_send_failed_spans_total{job="pods", instance="g", service_name="runtrace-gateway"}'
        values: _x20 7x29 9x29 stale _ 9x30
      - series: 'otelcol_process_uptime_seconds_total{job="pods", instance="g", service_name="runtrace-gateway"}'
        values: 0+60x79 stale 0+60x31
      - series: 'otelcol_exporter_send_failed_spans_total{job="pods", instance="other"}'
        values: 0+5x120
    promql_expr_test:
      - {expr: *firing, eval_time: 19m, exp_samples: []}
      - {expr: *firing, eval_time: 20m, exp_samples: [{labels: '{alertname="RunTraceGatewayDroppedSpans"}', value: 1}]}
      - {expr: *firing, eval_time: 40m, exp_samples: []}
      - {expr: *firing, eval_time: 51m, exp_samples: [{labels: '{alertname="RunTraceGatewayDroppedSpans"}', value: 1}]}
      - {expr: *firing, eval_time: 70m, exp_samples: []}
      - {expr: *firing, eval_time: 83m, exp_samples: [{labels: '{alertname="RunTraceGatewayDroppedSpans"}', value: 1}]}
      - {expr: *firing, eval_time: 100m, exp_samples: []}

  - name: a gateway that is stuck, but not one that is busy, and then one that is down
    interval: 1m
    input_series:
      - series: 'up{job="runtrace", instance="a"}'
        values: 1x120
      - series: 'otelcol_exporter_queue_size{job="pods", instance="g", service_name="runtrace-gateway"}'
        values: 3x39 0x9 stale
      - series: 'otelcol_exporter_sent_spans_total{job="pods", instance="g", service_name="runtrace-gateway"}'
        values: 0+10x20 200x18 900x9 stale
      - series: 'otelcol_exporter_queue_capacity{job="pods", instance="g", service_name="runtrace-gateway"}'
        values: 1000x49 stale
      - series: 'up{job="pods", instance="g"}'
        values: 1x49 0x10
    promql_expr_test:
      - {expr: *firing, eval_time: 20m, exp_samples: []}
      - {expr: *firing, eval_time: 32m, exp_samples: [{labels: '{alertname="RunTraceGatewayBacklog"}', value: 1}]}
      - {expr: *firing, eval_time: 42m, exp_samples: []}
      - {expr: *firing, eval_time: 55m, exp_samples: [{labels: '{alertname="RunTraceGatewayDown"}', value: 1}]}
