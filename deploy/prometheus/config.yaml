# Prometheus for docker-compose.yml. Jobs send their metrics to Jaeger's OTLP port, and it serves them here.

global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: training
    # Keep the job and instance that each rank gave, and not Jaeger's own.
    honor_labels: true
    static_configs:
      - targets: ["jaeger:8889"]
