# Somewhere to look at traces on one machine. docs/guides/existing-stack.md has the details.
#
#   docker compose up                    Jaeger:  send to localhost:4318,  open http://localhost:16686
#   docker compose --profile tempo up    Tempo too: send to localhost:14318, open http://localhost:3000
#                                        and Prometheus: send metrics to localhost:4318, open http://localhost:9090
#
# Nothing here asks for a password, so every port is published on 127.0.0.1 only.

name: otel-torch

services:
  jaeger:
    image: cr.jaegertracing.io/jaegertracing/jaeger:2.20.0
    command: [--config, /etc/jaeger/config.yaml]
    environment:
      LISTEN_HOST: 0.0.0.0
      DATA_DIR: /tmp/jaeger
    volumes:
      - ./deploy/jaeger/config.yaml:/etc/jaeger/config.yaml:ro
      # The image's user may write only to /tmp, and a volume takes the permissions of the place it covers.
      - jaeger-data:/tmp
    ports:
      - 127.0.0.1:4317:4317 # OTLP over gRPC
      - 127.0.0.1:4318:4318 # OTLP over HTTP
      - 127.0.0.1:16686:16686 # UI and query API
    restart: unless-stopped

  tempo:
    profiles: [tempo]
    image: grafana/tempo:3.0.3
    command: [-target=all, -config.file=/etc/tempo.yaml]
    volumes:
      - ./deploy/tempo/config.yaml:/etc/tempo.yaml:ro
      - tempo-data:/var/tempo
    ports:
      - 127.0.0.1:14317:4317 # OTLP over gRPC
      - 127.0.0.1:14318:4318 # OTLP over HTTP
      - 127.0.0.1:3200:3200 # query API
    restart: unless-stopped

  prometheus:
    profiles: [tempo, prometheus]
    image: prom/prometheus:v3.5.0
    command: [--config.file=/etc/prometheus/config.yaml, --storage.tsdb.path=/prometheus]
    volumes:
      - ./deploy/prometheus/config.yaml:/etc/prometheus/config.yaml:ro
      - ./deploy/prometheus/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus-data:/prometheus
    ports:
      - 127.0.0.1:9090:9090
    depends_on: [jaeger]
    restart: unless-stopped

  grafana:
    profiles: [tempo]
    image: grafana/grafana:13.0.1
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Editor # the least role that has Explore
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/training.json
    volumes:
      - ./deploy/grafana/datasources.yaml:/etc/grafana/provisioning/datasources/otel-torch.yaml:ro
      - ./deploy/grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/otel-torch.yaml:ro
      - ./deploy/grafana/training.json:/etc/grafana/dashboards/training.json:ro
      - grafana-data:/var/lib/grafana
    ports:
      - 127.0.0.1:3000:3000
    depends_on: [tempo, prometheus]
    restart: unless-stopped

volumes:
  jaeger-data:
  tempo-data:
  prometheus-data:
  grafana-data:
