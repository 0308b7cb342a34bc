# An OpenTelemetry Collector (contrib) between many sidecars and one backend.
# A sidecar's duty ends when this acknowledges, so it acknowledges only what is on disk: the queue
# is fsynced, and there is no batch processor ahead of it. It waits without a limit for a backend
# that is away or busy, but it DROPS what the backend refuses, as for a bad token. So scrape its
# metrics: dashboards/alerts.yml watches them.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:GATEWAY_HOST:-127.0.0.1}:${env:GATEWAY_GRPC_PORT:-4317}
      http:
        endpoint: ${env:GATEWAY_HOST:-127.0.0.1}:${env:GATEWAY_HTTP_PORT:-4318}

processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: 512

extensions:
  file_storage:
    directory: ${env:GATEWAY_DATA_DIR:-/var/lib/otelcol}
    create_directory: true
    fsync: true

exporters:
  otlp:
    endpoint: ${env:GATEWAY_BACKEND:-http://jaeger:4317}
    tls:
      insecure: ${env:GATEWAY_BACKEND_INSECURE:-true}
    sending_queue:
      storage: file_storage
    retry_on_failure:
      max_elapsed_time: 0

service:
  extensions: [file_storage]
  telemetry:
    resource:
      service.name: runtrace-gateway # The alerts look for this.
    metrics:
      readers:
        - pull:
            exporter:
              prometheus:
                host: ${env:GATEWAY_HOST:-127.0.0.1}
                port: ${env:GATEWAY_METRICS_PORT:-8888}
                # The alerts use the names with suffixes, whatever a release's default is.
                without_type_suffix: false
                without_units: false
                with_resource_constant_labels: {included: [service.name]}
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp]
