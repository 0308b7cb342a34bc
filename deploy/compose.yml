# `make stack` writes two random tokens to deploy/.env and starts this. Every port is on loopback.
name: runtrace

x-runtrace: &runtrace
  build: {context: .., dockerfile: deploy/Dockerfile}
  read_only: true
  cap_drop: [ALL]
  restart: unless-stopped

x-shared: &shared
  RUNTRACE_SPOOL_DIR: /spool
  RUNTRACE_TOKEN: ${RUNTRACE_TOKEN:?run make stack}
  RUNTRACE_ADMIN_TOKEN: ${RUNTRACE_ADMIN_TOKEN:?run make stack}

services:
  sidecar:
    <<: *runtrace
    environment:
      <<: *shared
      RUNTRACE_GRPC: 0.0.0.0:4327
      RUNTRACE_HTTP: 0.0.0.0:4328
      RUNTRACE_TRACE_URL: http://127.0.0.1:16686/trace/{traceId}
      OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318
    ports: ["127.0.0.1:4327:4327", "127.0.0.1:4328:4328"]
    volumes: [journal:/data, spool:/spool]

  # Stands in for your agent, which needs the same spool and group, whatever its user is.
  demo:
    <<: *runtrace
    environment: *shared
    group_add: ["65532"]
    volumes: [spool:/spool]
    tmpfs: [/tmp]
    init: true
    entrypoint: [sh, -c, "while true; do runtrace demo --to http://sidecar:4328; sleep 10; done"]
    healthcheck: {disable: true}
    depends_on:
      sidecar: {condition: service_healthy}

  jaeger:
    image: jaegertracing/jaeger:2.12.0
    command: [--config, /jaeger.yml]
    environment: {JAEGER_HOST: 0.0.0.0, OTEL_TRACES_SAMPLER: always_off}
    ports: ["127.0.0.1:16686:16686"]
    volumes: [./jaeger.yml:/jaeger.yml:ro]

  prometheus:
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/runtrace/deploy/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --enable-feature=exemplar-storage
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/runtrace/deploy/prometheus.yml:ro
      - ../dashboards/alerts.yml:/etc/runtrace/dashboards/alerts.yml:ro

  alertmanager:
    image: prom/alertmanager:v0.28.1
    ports: ["127.0.0.1:9093:9093"]
    volumes: [./alertmanager.yml:/etc/alertmanager/alertmanager.yml:ro]

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_SECURITY_ADMIN_PASSWORD: ${RUNTRACE_ADMIN_TOKEN:?run make stack}
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasources.yml:/etc/grafana/provisioning/datasources/runtrace.yml:ro
      - ./grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/runtrace.yml:ro
      - ../dashboards:/etc/runtrace/dashboards:ro

volumes:
  journal:
  spool: # Takes its group and mode from the sidecar's image.
