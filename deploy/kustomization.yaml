# The Collector's agents and gateway, in the namespace otel-torch:
#   kubectl apply -k deploy
# Set BACKEND_ENDPOINT first. kubernetes/training-job.yaml is an example of a job that sends to them.

apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: otel-torch

resources:
  - kubernetes/namespace.yaml
  - kubernetes/agent.yaml
  - kubernetes/gateway.yaml

images:
  - name: collector
    newName: ghcr.io/open-telemetry/opentelemetry-collector-releases/opentelemetry-collector-contrib
    newTag: 0.165.0

configMapGenerator:
  - name: agent
    files: [config.yaml=collector/agent.yaml]
  - name: gateway
    files: [config.yaml=collector/gateway.yaml]
  - name: backend
    literals:
      # Jaeger, Tempo or anything else that takes OTLP over HTTP.
      - BACKEND_ENDPOINT=http://tempo.observability.svc:4318
