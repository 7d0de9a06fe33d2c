# Jaeger v2 on one machine, with storage that outlives a restart:
#   jaeger --config deploy/jaeger/config.yaml
# LISTEN_HOST is the address to listen on, and DATA_DIR where traces are kept.

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:LISTEN_HOST:-127.0.0.1}:4317
      http:
        endpoint: ${env:LISTEN_HOST:-127.0.0.1}:4318

exporters:
  jaeger_storage_exporter:
    trace_storage: traces
  # Jaeger stores no metrics. It passes them on to a Prometheus that scrapes this port.
  prometheus:
    endpoint: ${env:LISTEN_HOST:-127.0.0.1}:8889
    # With each point's own time, a rank that has stopped sending does not look alive.
    send_timestamps: true

extensions:
  jaeger_storage:
    backends:
      traces:
        badger:
          ephemeral: false
          directories:
            keys: ${env:DATA_DIR:-jaeger-data}/keys
            values: ${env:DATA_DIR:-jaeger-data}/values
          ttl:
            spans: 168h
  jaeger_query:
    storage:
      traces: traces
    http:
      endpoint: ${env:LISTEN_HOST:-127.0.0.1}:16686
    grpc:
      endpoint: 127.0.0.1:16685
    # Jaeger would otherwise trace its own queries into the same store.
    enable_tracing: false
    # Adjusting centres each rank within the step, which hides the one that came late.
    max_clock_skew_adjust: 0s

service:
  extensions: [jaeger_storage, jaeger_query]
  pipelines:
    # No batch processor: it would acknowledge spans before they are stored.
    traces:
      receivers: [otlp]
      exporters: [jaeger_storage_exporter]
    metrics:
      receivers: [otlp]
      exporters: [prometheus]
  telemetry:
    metrics:
      level: none
