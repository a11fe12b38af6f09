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
            - '{"kv_connector": "NixlConnector", "kv_role": "kv_producer"}'
          env:
            - name: VLLM_NIXL_SIDE_CHANNEL_HOST # where decode is told to fetch from
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - {name: UCX_TCP_TX_SEG_SIZE, value: 2M}
            - {name: UCX_TCP_RX_SEG_SIZE, value: 2M}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: cache, mountPath: /cache}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 1800
          livenessProbe:
            httpGet: {path: /health, port: http}
      volumes:
        - name: cache
          emptyDir: {}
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
            - {name: UCX_TCP_TX_SEG_SIZE, value: 2M}
            - {name: UCX_TCP_RX_SEG_SIZE, value: 2M}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: cache, mountPath: /cache}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 1800
          livenessProbe:
            httpGet: {path: /health, port: http}
      volumes:
        - name: cache
          emptyDir: {}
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
