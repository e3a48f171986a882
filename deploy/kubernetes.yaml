# Push the image to your registry and name it below, create the bucket, and then:
#   kubectl create secret generic litesplit --from-literal LITESPLIT_API_KEYS=admin:...,inference:... \
#     --from-literal AWS_ACCESS_KEY_ID=... --from-literal AWS_SECRET_ACCESS_KEY=...
#   kubectl apply -f deploy/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: litesplit
spec:
  replicas: 2
  selector:
    matchLabels: {app: litesplit}
  strategy:
    # One pod at a time, so that an update needs no spare GPU.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels: {app: litesplit}
    spec:
      # The pause below, then --timeout and 5 s for accepted requests, and 10 s to spare.
      terminationGracePeriodSeconds: 85
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: litesplit
          image: registry.example.com/litesplit
          env:
            - {name: LITESPLIT_DEVICE, value: cuda}
            - {name: LITESPLIT_GRPC_PORT, value: "8001"}
            - {name: LITESPLIT_STORE, value: "s3://models"}
            # A new pod is ready once it has warmed this name's model. An unknown name is only logged.
            - {name: LITESPLIT_WARM, value: prod}
            - {name: AWS_REGION, value: us-east-1}
            # Without keys in the secret, the server stops.
            - {name: LITESPLIT_ALLOW_OPEN_ACCESS, value: "false"}
          envFrom:
            - secretRef: {name: litesplit}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {nvidia.com/gpu: 1, memory: 16Gi}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # Requests keep arriving until every proxy has heard that the pod is leaving. SIGTERM comes after this.
            preStop:
              exec: {command: [sleep, "10"]}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        # Compiled kernels outlast a container's restart here. For a new pod to find them, use a persistent volume.
        - {name: data, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: litesplit
spec:
  selector: {app: litesplit}
  # A sequence's state is in one pod.
  sessionAffinity: ClientIP
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: litesplit
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: litesplit}
