global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [../dashboards/alerts.yml]

alerting:
  alertmanagers:
    - static_configs:
        - targets: [alertmanager:9093]

scrape_configs:
  - job_name: runtrace
    static_configs:
      - targets: [sidecar:4329]
  - job_name: runtrace-gateway
    static_configs:
      - targets: [] # Add each Collector that runs otel-gateway.yml, such as otel-gateway:8888.
