# Four nodes of eight GPUs, each sending to the agent on its node. Put in your image, which needs
# otel-torch installed, and your script.

apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  # Gives the first pod the name train-0.train, by which the others find it.
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { batch.kubernetes.io/job-name: train }
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      containers:
        - name: train
          image: registry.example.com/train:1.0
          command: [otel-torch, run, --]
          args:
            - torchrun
            - --nnodes=4
            - --nproc-per-node=8
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=train-0.train
            - --max-restarts=3
            - train.py
          env:
            - { name: OTEL_TORCH_ENDPOINT, value: "http://agent.otel-torch.svc:4318" }
            - name: JOB_UID
              valueFrom:
                fieldRef: { fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']" }
            - name: POD_NAME
              valueFrom:
                fieldRef: { fieldPath: metadata.name }
            - name: NODE_NAME
              valueFrom:
                fieldRef: { fieldPath: spec.nodeName }
            # Replaced pods stay in the same run.
            - { name: OTEL_TORCH_RUN_ID, value: train-$(JOB_UID) }
            - name: OTEL_RESOURCE_ATTRIBUTES
              value: k8s.pod.name=$(POD_NAME),k8s.node.name=$(NODE_NAME)
          resources:
            limits: { nvidia.com/gpu: 8 }
          volumeMounts:
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        - name: shared-memory
          emptyDir: { medium: Memory }
