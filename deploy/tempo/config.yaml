# Tempo 3 as one process in a container, with everything under /var/tempo.
# The limit on a trace's size is the default, which otel-torch's traces keep within.

server:
  http_listen_port: 3200

distributor:
  receivers:
    otlp:
      protocols:
        grpc:
          endpoint: 0.0.0.0:4317
        http:
          endpoint: 0.0.0.0:4318
  # At the default of 2048, an exception's stack would lose its innermost frames.
  max_attribute_bytes: 32768

query_frontend:
  # By default a search leaves out the last 30 seconds, where a job that has just failed is.
  query_end_cutoff: 0s

live_store:
  wal:
    # By default a search of their time misses spans that came more than two minutes late, as they do after
    # an outage or from `otel-torch send`.
    ingestion_time_range_slack: 168h

storage:
  trace:
    backend: local
    local:
      path: /var/tempo/blocks
    wal:
      path: /var/tempo/wal
      ingestion_time_range_slack: 168h

usage_report:
  reporting_enabled: false
