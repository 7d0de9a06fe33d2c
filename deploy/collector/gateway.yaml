# One or more for the cluster. It takes spans from the agents, and holds them on disk while the backend
# at BACKEND_ENDPOINT is slow or away. Replicas share nothing, so any load balancer serves:
#   LISTEN_HOST=0.0.0.0 BACKEND_ENDPOINT=http://tempo:4318 otelcol-contrib --config deploy/collector/gateway.yaml
# It has no authentication: keep it on the cluster's own network.
#
# LISTEN_HOST is 127.0.0.1 by default, and HTTP_PORT, GRPC_PORT and METRICS_PORT are 4318, 4317 and 8888.
# Alert on otelcol_exporter_queue_size from the last. DATA_DIR holds the queue, and should be a local disk.
# Set `fsync` under `file_storage` for the queue to outlive a loss of power too.
# Its 50 million spans take about 22 GB, and last 1,024 ranks 80 minutes at a step a second.

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:LISTEN_HOST:-127.0.0.1}:${env:GRPC_PORT:-4317}
      http:
        endpoint: ${env:LISTEN_HOST:-127.0.0.1}:${env:HTTP_PORT:-4318}

processors:
  # Short of memory or of queue, the gateway refuses spans, and the agents keep them and try again.
  memory_limiter:
    check_interval: 1s
    limit_mib: 1600

exporters:
  otlp_http:
    endpoint: ${env:BACKEND_ENDPOINT}
    timeout: 60s
    retry_on_failure:
      initial_interval: 1s
      max_interval: 10s
      max_elapsed_time: 0s # never give up
    sending_queue:
      storage: file_storage
      num_consumers: 8
      sizer: items
      queue_size: 50000000
      # Far below the 20 MiB that Jaeger and Tempo take in one request.
      batch: { flush_timeout: 200ms, min_size: 4096, max_size: 4096 }

extensions:
  file_storage:
    directory: ${env:DATA_DIR:-gateway-queue}
    create_directory: true
    compaction:
      on_rebound: true
      directory: ${env:DATA_DIR:-gateway-queue}

service:
  extensions: [file_storage]
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_http]
  telemetry:
    metrics:
      readers:
        - pull:
            exporter:
              prometheus:
                host: ${env:LISTEN_HOST:-127.0.0.1}
                port: ${env:METRICS_PORT:-8888}
