# The alerts, and the recording rules that they and the dashboards read. They work under any job
# name. Each runbook_url is a path in this repository: put your own copy's address in front of it.
# `promtool test rules *_test.yml` checks these rules.
groups:
  # increase() misses a series' first value, and all that is counted between two scrapes that lie
  # far apart. These rules record instead what each counter has gained since it was last seen.
  - name: runtrace-counters
    rules:
      # A sidecar is its pod, if it has one: a pod's address changes, while its totals live on.
      - record: runtrace:sidecar:info
        expr: |
          topk by (job, namespace, sidecar) (1,
            max by (job, namespace, pod, instance, sidecar) (
              label_replace(
                label_replace(timestamp(runtrace_build_info), "sidecar", "$1", "instance", "(.+)"),
                "sidecar", "$1", "pod", "(.+)"
              )
            )
          ) > bool 0

      # Only our own labels are kept, since a target's may change. A series that its sidecar no
      # longer shows has made way for another, and starts again from 0.
      - record: runtrace:counter:value
        expr: |
          max by (
            job, namespace, sidecar, metric,
            cause, code, currency, kind, le, model, name, reason, service, stage, status, tool, type
          ) (
            label_replace(
              {__name__=~"runtrace_.+_(total|bucket)"}, "metric", "$1", "__name__", "runtrace_(.+)"
            )
            * on (job, namespace, pod, instance) group_left (sidecar) runtrace:sidecar:info
          )
          or
          0 * (runtrace:counter:value > 0)
          and on (job, namespace, sidecar)
          (runtrace:sidecar:info and on (job, namespace, pod, instance) runtrace_build_info)

      # Values are remembered for an hour. These sidecars were seen before that, or before these
      # rules were loaded, so their totals are not new.
      - record: runtrace:sidecar:returning
        expr: |
          runtrace:sidecar:info
          and on (job, namespace, sidecar) (
            last_over_time(runtrace:sidecar:info[15d] offset 1ms)
            or
            runtrace:sidecar:info and on (job, namespace, pod, instance) runtrace_build_info offset 10m
          )
          unless on (job, namespace, sidecar) last_over_time(runtrace:sidecar:info[1h] offset 1ms)

      # A series that is new, or has fallen, has gained its whole value. `offset 1ms` leaves out
      # this evaluation. Add these samples up with sum_over_time(); there are none of 0.
      - record: runtrace:counter:gain
        expr: |
          (
            runtrace:counter:value - last_over_time(runtrace:counter:value[1h] offset 1ms) >= 0
            or runtrace:counter:value
          )
          * on (job, namespace, sidecar) group_left (instance) runtrace:sidecar:info > 0
          unless on (job, namespace, sidecar) runtrace:sidecar:returning

  - name: runtrace
    rules:
      # A target is a sidecar by its job, by the label that deploy/kubernetes.yml gives its pod, or
      # by having answered as one.
      - record: runtrace:sidecar:up
        expr: |
          up{job="runtrace"}
          or up{runtrace="sidecar"}
          or up and on (job, instance) (runtrace_build_info or runtrace:sidecar:up)

      - record: runtrace:last_loss:timestamp_seconds
        expr: |
          runtrace_last_loss_timestamp_seconds > 0
          or label_replace(runtrace_last_host_loss_timestamp_seconds > 0, "outcome", "host_lost", "", "")
          or label_replace(runtrace_last_journal_damage_timestamp_seconds > 0, "outcome", "damage", "", "")

      # A loss is recent for 15 minutes after it happened or, if we could not scrape it then, after
      # we first saw it, at any address of its pod. max_over_time bridges a restart.
      - record: runtrace:recent_loss:timestamp_seconds
        expr: |
          max_over_time(runtrace:last_loss:timestamp_seconds[15m]) > time() - 15 * 60
          or
          (
            max_over_time(runtrace:last_loss:timestamp_seconds[15m]) > time() - 6 * 3600
            unless
            max_over_time(runtrace:last_loss:timestamp_seconds[15m])
              == max_over_time(runtrace:last_loss:timestamp_seconds[6h] offset 15m)
            unless
            max_over_time(runtrace:last_loss:timestamp_seconds[15m])
              == on (job, namespace, pod, service, outcome, stage, reason) group_left ()
              max by (job, namespace, pod, service, outcome, stage, reason) (
                max_over_time(runtrace:last_loss:timestamp_seconds[6h] offset 15m)
              )
          )

      - alert: RunTraceExportsDropped
        expr: runtrace:recent_loss:timestamp_seconds{outcome="dropped"} > 0
        labels: {severity: critical}
        annotations:
          summary: Runs were dropped before they reached the sidecar.
          description: "{{ $labels.service }} dropped runs at stage {{ $labels.stage }}: {{ $labels.reason }}."
          runbook_url: docs/runbook.md#runtraceexportsdropped

      - alert: RunTraceExportsFailed
        expr: runtrace:recent_loss:timestamp_seconds{outcome="failed"} > 0
        labels: {severity: warning}
        annotations:
          summary: Runs were refused.
          description: "Runs of {{ $labels.service }} failed at stage {{ $labels.stage }}: {{ $labels.reason }}."
          runbook_url: docs/runbook.md#runtraceexportsfailed

      - alert: RunTraceFailedExportsEvicted
        expr: runtrace:recent_loss:timestamp_seconds{outcome="evicted"} > 0
        labels: {severity: critical}
        annotations:
          summary: Failed runs were deleted for room, and can no longer be retried.
          description: "{{ $labels.instance }} deleted failed runs of {{ $labels.service }}."
          runbook_url: docs/runbook.md#runtracefailedexportsevicted

      # No `for`, which would start again whenever the cause changes.
      - alert: RunTraceBackendFailing
        expr: |
          runtrace_backend_failing == 1
          and on (job, instance)
          min_over_time(max by (job, instance) (runtrace_backend_failing)[2m:15s]) == 1
          and on (job, instance) runtrace_backend_failing offset 2m == 1
        labels: {severity: warning}
        annotations:
          summary: The backend is not taking spans, which wait in the journal.
          description: "{{ $labels.instance }} cannot deliver to its backend: {{ $labels.cause }}."
          runbook_url: docs/runbook.md#runtracebackendfailing

      - alert: RunTraceRunsSetAside
        expr: runtrace_spans_set_aside > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The backend keeps refusing some runs, while it takes others.
          description: "{{ $labels.instance }} has set {{ $value }} spans aside, and still retries them."
          runbook_url: docs/runbook.md#runtracerunssetaside

      # Spans that are set aside grow old too. Beside them, only the others' backlog counts.
      - alert: RunTraceBacklogAging
        expr: |
          runtrace_oldest_pending_age_seconds > 300
          unless
          runtrace_spans_pending - (runtrace_spans_set_aside > 0)
            <= increase(runtrace_spans_exported_total[5m])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The backend is not confirming spans, or not quickly enough.
          description: "A span has waited in {{ $labels.instance }} for {{ $value | humanizeDuration }}."
          runbook_url: docs/runbook.md#runtracebacklogaging

      # Not the file's size: exported history fills a healthy journal, and makes way by itself.
      - alert: RunTraceJournalNearLimit
        expr: runtrace_journal_undelivered_bytes / runtrace_journal_capacity_bytes > 0.8
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The journal is nearly full of undelivered runs.
          description: "They take {{ $value | humanizePercentage }} of the journal of {{ $labels.instance }}."
          runbook_url: docs/runbook.md#runtracejournalnearlimit

      - alert: RunTraceJournalUnwritable
        expr: min_over_time(runtrace_journal_writable[1m]) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The sidecar cannot write its journal.
          description: "{{ $labels.instance }} refuses new runs."
          runbook_url: docs/runbook.md#runtracejournalunwritable

      - alert: RunTraceJournalDamaged
        expr: runtrace:recent_loss:timestamp_seconds{outcome="damage"} > 0
        labels: {severity: critical}
        annotations:
          summary: A sidecar found its journal damaged, and saved what it could read.
          description: "{{ $labels.instance }} kept its damaged journal aside."
          runbook_url: docs/runbook.md#runtracejournaldamaged

      - alert: RunTraceSidecarDown
        expr: runtrace:sidecar:up == 0 or absent(runtrace:sidecar:up)
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: A sidecar cannot be scraped.
          description: '{{ or $labels.instance "Every sidecar" }} has been away for 3 minutes.'
          runbook_url: docs/runbook.md#runtracesidecardown

      # Uptime leaves out browser tabs and hosts that said goodbye; short scripts never reach it.
      - alert: RunTracePluginsSilent
        expr: |
          time() - max by (service) (runtrace_plugin_last_heartbeat_timestamp_seconds) > 120
          and
          max by (service) (runtrace_plugin_uptime_seconds) > 600
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: A long-running service has stopped reporting.
          description: "No plugin of {{ $labels.service }} has been heard for {{ $value | humanizeDuration }}."
          runbook_url: docs/runbook.md#runtracepluginssilent

      - alert: RunTraceSpoolFailing
        expr: max_over_time(runtrace_plugin_spool_failing[1m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A plugin cannot use its spool, so its runs would die with their host.
          description: "The spool of {{ $labels.service }} beside {{ $labels.instance }} is full or cannot be written."
          runbook_url: docs/runbook.md#runtracespoolfailing

      - alert: RunTraceRunsLostWithHost
        expr: runtrace:recent_loss:timestamp_seconds{outcome="host_lost"} > 0
        labels: {severity: warning}
        annotations:
          summary: A host fell silent with runs still open.
          description: "{{ $labels.instance }} ended open runs of {{ $labels.service }} as host_lost."
          runbook_url: docs/runbook.md#runtracerunslostwithhost

      # `for` outlasts the minute in which a dead host's runs still look open.
      - alert: RunTraceSpanOpenTooLong
        expr: runtrace_open_span_age_seconds > 15 * 60
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A run seems to hang.
          description: "A run of {{ $labels.name }} in {{ $labels.service }} has been in one span for {{ $value | humanizeDuration }}."
          runbook_url: docs/runbook.md#runtracespanopentoolong

      - alert: RunTraceRunsFailing
        expr: |
          sum by (service, name) (sum_over_time(runtrace:counter:gain{metric="runs_total", status="failed"}[15m]))
          /
          (sum by (service, name) (sum_over_time(runtrace:counter:gain{metric="runs_total"}[15m])) >= 10)
          > 0.2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A high share of an agent's runs fail.
          description: "{{ $value | humanizePercentage }} of the runs of {{ $labels.name }} in {{ $labels.service }} failed."
          runbook_url: docs/runbook.md#runtracerunsfailing

      - alert: RunTraceContextBudgetExceeded
        expr: |
          max by (service, name) (max_over_time(runtrace_last_run_code_timestamp_seconds{
            code=~"CONTEXT_BUDGET_EXCEEDED|.*Context(Window|Overflow).*"
          }[15m])) > time() - 15 * 60
        labels: {severity: warning}
        annotations:
          summary: Runs are outgrowing their context window.
          description: "A run of {{ $labels.name }} in {{ $labels.service }} exceeded its context budget."
          runbook_url: docs/runbook.md#runtracecontextbudgetexceeded

  # For deploy/otel-gateway.yml, whose service name tells it from other Collectors.
  - name: runtrace-gateway
    rules:
      # The counter is born at the first drop, and again after each restart.
      - alert: RunTraceGatewayDroppedSpans
        expr: |
          increase(otelcol_exporter_send_failed_spans_total{service_name="runtrace-gateway"}[15m]) > 0
          or
          max_over_time(otelcol_exporter_send_failed_spans_total{service_name="runtrace-gateway"}[15m]) > 0
          unless last_over_time(otelcol_exporter_send_failed_spans_total{service_name="runtrace-gateway"}[1d] offset 15m)
          or
          otelcol_exporter_send_failed_spans_total{service_name="runtrace-gateway"} > 0
          and on (job, instance) otelcol_process_uptime_seconds_total < 15 * 60
        labels: {severity: critical}
        annotations:
          summary: The gateway dropped spans that its backend refused.
          description: "{{ $labels.instance }} dropped spans that sidecars count as exported."
          runbook_url: docs/runbook.md#runtracegatewaydroppedspans

      # Sidecars see nothing of this until the queue is full.
      - alert: RunTraceGatewayBacklog
        expr: |
          min_over_time(otelcol_exporter_queue_size{service_name="runtrace-gateway"}[5m]) > 0
          unless on (job, instance)
          increase(otelcol_exporter_sent_spans_total{service_name="runtrace-gateway"}[5m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The gateway cannot deliver to its backend.
          description: "{{ $labels.instance }} holds {{ $value }} requests or more, and has delivered none for 5 minutes."
          runbook_url: docs/runbook.md#runtracegatewaybacklog

      - alert: RunTraceGatewayDown
        expr: |
          up{job="runtrace-gateway"} == 0
          or
          up == 0 and on (job, instance) last_over_time(otelcol_exporter_queue_capacity{service_name="runtrace-gateway"}[1d])
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: The gateway cannot be scraped, so its drops would go unseen.
          description: "{{ $labels.instance }} has been away for 3 minutes."
          runbook_url: docs/runbook.md#runtracegatewaydown
