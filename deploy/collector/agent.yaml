# One on each training node. It takes spans from the node's ranks, writes them to disk before it
# acknowledges them, and forwards them to GATEWAY_ENDPOINT:
#   GATEWAY_ENDPOINT=http://gateway:4318 otelcol-contrib --config deploy/collector/agent.yaml
# A small cluster can point it straight at the backend.
#
# LISTEN_HOST is 127.0.0.1 by default, and HTTP_PORT, GRPC_PORT and METRICS_PORT are 4318, 4317 and 8888.
# Alert on otelcol_exporter_queue_size from the last. DATA_DIR holds the queue, and should be a local disk.
# Set `fsync` under `file_storage` for the queue to outlive a loss of power too.
# Its 2 million spans take about 1 GB, and last eight ranks 7 hours at a step a second.

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:LISTEN_HOST:-127.0.0.1}:${env:GRPC_PORT:-4317}
      http:
        endpoint: ${env:LISTEN_HOST:-127.0.0.1}:${env:HTTP_PORT:-4318}

processors:
  # Short of memory or of queue, the agent refuses spans, and the ranks keep them and try again.
  memory_limiter:
    check_interval: 1s
    limit_mib: 400

exporters:
  otlp_http:
    endpoint: ${env:GATEWAY_ENDPOINT}
    timeout: 30s
    retry_on_failure:
      initial_interval: 1s
      max_interval: 10s
      max_elapsed_time: 0s # never give up
    sending_queue:
      storage: file_storage
      num_consumers: 2
      sizer: items
      queue_size: 2000000
      # One request a second from each node, however many ranks it has.
      batch: { flush_timeout: 1s, min_size: 4096, max_size: 4096 }

extensions:
  file_storage:
    directory: ${env:DATA_DIR:-agent-queue}
    create_directory: true
    compaction:
      on_rebound: true
      directory: ${env:DATA_DIR:-agent-queue}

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
