apiVersion: v1
kind: Service
metadata:
  name: agent
spec:
  selector: { app.kubernetes.io/name: otel-torch-agent }
  # A rank reaches the agent on its own node, and no other.
  internalTrafficPolicy: Local
  ports:
    - { name: otlp-grpc, port: 4317 }
    - { name: otlp-http, port: 4318 }
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: agent
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: otel-torch-agent }
  template:
    metadata:
      labels: { app.kubernetes.io/name: otel-torch-agent }
    spec:
      automountServiceAccountToken: false
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: agent
          image: collector
          args: [--config, /etc/agent/config.yaml]
          env:
            - { name: LISTEN_HOST, value: 0.0.0.0 }
            - { name: DATA_DIR, value: /var/lib/queue }
            - { name: GATEWAY_ENDPOINT, value: "http://gateway:4318" }
          ports:
            - { name: metrics, containerPort: 8888 }
          readinessProbe:
            tcpSocket: { port: 4318 }
          resources:
            requests: { cpu: 100m, memory: 256Mi }
            limits: { memory: 512Mi }
          securityContext:
            runAsUser: 0 # the kubelet creates a hostPath for root
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/agent }
            - { name: queue, mountPath: /var/lib/queue }
      volumes:
        - name: config
          configMap: { name: agent }
        # Outlives the pod. Where hostPath is forbidden, an emptyDir still outlives a crash.
        - name: queue
          hostPath: { path: /var/lib/otel-torch-agent, type: DirectoryOrCreate }
