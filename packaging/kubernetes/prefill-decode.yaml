# Prefill and decode on separate GPUs, behind vllm-router. Put your image's name in place of glim, your model in
# place of the demo's, and your pods' subnet in place of 10.0.0.0/8. State moves between the pods directly, by TCP.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: glim-prefill
spec:
  selector:
    matchLabels: {app: glim-prefill}
  template:
    metadata:
      labels: {app: glim-prefill}
    spec:
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: glim
          image: glim
          args:
            - /usr/share/glim/tiny-flash
            - --kv-transfer-config
            - '{"kv_connector": "NixlConnector", "kv_role": "kv_producer", "kv_port": 5600}'
          env:
            - name: VLLM_NIXL_SIDE_CHANNEL_HOST # where decode is told to fetch from
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {nvidia.com/gpu: 1}
          securityContext:
            capabilities: {add: [IPC_LOCK]} # RDMA locks memory
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 1800
          livenessProbe:
            httpGet: {path: /health, port: http}
      volumes:
        - name: cache
          emptyDir: {}
        - name: shm # NCCL and UCX need more than the default of 64 MB
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: glim-prefill
spec:
  selector: {app: glim-prefill}
  ports:
    - {port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: glim-decode
spec:
  selector:
    matchLabels: {app: glim-decode}
  template:
    metadata:
      labels: {app: glim-decode}
    spec:
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: glim
          image: glim
          args:
            - /usr/share/glim/tiny-flash
            - --kv-transfer-config
            - >-
              {"kv_connector": "NixlConnector", "kv_role": "kv_consumer",
              "kv_connector_extra_config": {"allowed_peers": ["10.0.0.0/8"]}}
          env:
            - name: VLLM_NIXL_SIDE_CHANNEL_HOST
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {nvidia.com/gpu: 1}
          securityContext:
            capabilities: {add: [IPC_LOCK]} # RDMA locks memory
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 1800
          livenessProbe:
            httpGet: {path: /health, port: http}
      volumes:
        - name: cache
          emptyDir: {}
        - name: shm # NCCL and UCX need more than the default of 64 MB
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: glim-decode
spec:
  selector: {app: glim-decode}
  ports:
    - {port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: glim-router
spec:
  selector:
    matchLabels: {app: glim-router}
  template:
    metadata:
      labels: {app: glim-router}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 10001}
      containers:
        - name: router
          image: vllm-router # any image with `pip install vllm-router==0.1.17`
          command: [vllm-router]
          args:
            - --vllm-pd-disaggregation
            - --prefill=http://glim-prefill:8000
            - --decode=http://glim-decode:8000
            - --policy=round_robin
            - --host=0.0.0.0
            - --port=8000
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
---
apiVersion: v1
kind: Service
metadata:
  name: glim
spec:
  selector: {app: glim-router}
  ports:
    - {port: 8000, targetPort: http}
---
# Only the router reaches the servers' HTTP, and only decode reaches prefill's KV transfer ports. Add a rule
# for whatever scrapes /metrics. A policy has no effect unless the cluster's network plugin enforces it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: glim-prefill
spec:
  podSelector:
    matchLabels: {app: glim-prefill}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {matchLabels: {app: glim-router}}
      ports:
        - {port: 8000}
    - from:
        - podSelector: {matchLabels: {app: glim-decode}}
      ports:
        - {port: 5600, endPort: 5607} # kv_port plus the rank, for up to eight GPUs
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: glim-decode
spec:
  podSelector:
    matchLabels: {app: glim-decode}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {matchLabels: {app: glim-router}}
      ports:
        - {port: 8000}
