# Written by `make manifests` from the Helm chart. It needs a Secret for the admin token:
#   kubectl create secret generic onnxd-admin --from-literal=token=$(openssl rand -hex 20)
---
# Source: onnxd/templates/disruption-budget.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: onnxd
  labels:
    app.kubernetes.io/name: onnxd
    app.kubernetes.io/instance: "onnxd"
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: onnxd
      app.kubernetes.io/instance: "onnxd"

---
# Source: onnxd/templates/claim.yaml
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: onnxd
  labels:
    app.kubernetes.io/name: onnxd
    app.kubernetes.io/instance: "onnxd"
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 20Gi

---
# Source: onnxd/templates/service.yaml
apiVersion: v1
kind: Service
metadata:
  name: onnxd
  labels:
    app.kubernetes.io/name: onnxd
    app.kubernetes.io/instance: "onnxd"
spec:
  type: ClusterIP
  selector:
    app.kubernetes.io/name: onnxd
    app.kubernetes.io/instance: "onnxd"
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc}
---
# Source: onnxd/templates/service.yaml
# Metrics need no token, so they stay inside the cluster whatever the type of the Service above.
apiVersion: v1
kind: Service
metadata:
  name: onnxd-metrics
  labels:
    app.kubernetes.io/name: onnxd
    app.kubernetes.io/instance: "onnxd"
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: onnxd
    app.kubernetes.io/instance: "onnxd"
  ports:
    - {name: metrics, port: 8002, targetPort: metrics}

---
# Source: onnxd/templates/deployment.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: onnxd
  labels:
    app.kubernetes.io/name: onnxd
    app.kubernetes.io/instance: "onnxd"
spec:
  replicas: 1
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      app.kubernetes.io/name: onnxd
      app.kubernetes.io/instance: "onnxd"
  template:
    metadata:
      labels:
        app.kubernetes.io/name: onnxd
        app.kubernetes.io/instance: "onnxd"
    spec:
      automountServiceAccountToken: false
      # Service links would set ONNXD_* variables, which the server reads as settings.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: onnxd
          image: "onnxd:0.1.0"
          imagePullPolicy: IfNotPresent
          command: [onnxd]
          args:
            - serve
            - --model-repository=/models
            - --require-model
            - --log-format=json
            - --max-connection-age-seconds=60
            - --drain-seconds=5
            - --admin-token-file=/secrets/admin/token
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          # The metrics port answers probes without TLS, for which the kubelet has no certificate.
          # A pod without a model is unready, but must live on to take the first upload.
          startupProbe:
            httpGet: {path: /v2/health/live, port: metrics}
            periodSeconds: 1
            failureThreshold: 600
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /v2/health/live, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            limits:
              cpu: "2"
              memory: 4Gi
            requests:
              cpu: "2"
              memory: 4Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: false}
            - {name: tmp, mountPath: /tmp}
            - {name: admin, mountPath: /secrets/admin, readOnly: true}
      volumes:
        - name: models
          persistentVolumeClaim:
            claimName: onnxd
            readOnly: false
        - {name: tmp, emptyDir: {}}
        - {name: admin, secret: {secretName: onnxd-admin}}
      # In a rollout the new pod starts beside the old one, on the node that has the volume.
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: onnxd
                  app.kubernetes.io/instance: "onnxd"
