apiVersion: 1

providers:
  - name: otel-torch
    type: file
    options:
      path: /etc/grafana/dashboards
