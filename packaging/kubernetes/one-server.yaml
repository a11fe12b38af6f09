# One server on one GPU. Put your image's name in place of glim, and your model in place of the demo's.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: glim
spec:
  selector:
    matchLabels: {app: glim}
  template:
    metadata:
      labels: {app: glim}
    spec:
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: glim
          image: glim
          args: [/usr/share/glim/tiny-flash]
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {nvidia.com/gpu: 1}
          securityContext:
            capabilities: {add: [IPC_LOCK]} # RDMA locks memory
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
          startupProbe: # long enough for a download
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
  name: glim
spec:
  selector: {app: glim}
  ports:
    - {port: 8000, targetPort: http}
