apiVersion: v1
kind: Service
metadata:
  name: gateway
spec:
  selector: { app.kubernetes.io/name: otel-torch-gateway }
  ports:
    - { name: otlp-http, port: 4318 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: gateway
spec:
  serviceName: gateway
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app.kubernetes.io/name: otel-torch-gateway }
  template:
    metadata:
      labels: { app.kubernetes.io/name: otel-torch-gateway }
    spec:
      automountServiceAccountToken: false
      securityContext: { runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001 }
      containers:
        - name: gateway
          image: collector
          args: [--config, /etc/gateway/config.yaml]
          envFrom:
            - configMapRef: { name: backend }
          env:
            - { name: LISTEN_HOST, value: 0.0.0.0 }
            - { name: DATA_DIR, value: /var/lib/queue }
          ports:
            - { name: metrics, containerPort: 8888 }
          readinessProbe:
            tcpSocket: { port: 4318 }
          resources:
            requests: { cpu: "1", memory: 1Gi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/gateway }
            - { name: queue, mountPath: /var/lib/queue }
      volumes:
        - name: config
          configMap: { name: gateway }
  volumeClaimTemplates:
    - metadata:
        name: queue
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 50Gi }
