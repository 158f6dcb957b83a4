image:
  # Where you pushed the result of `make image`.
  repository: onnxd
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# More than one needs s3.url, or a ReadWriteMany or ReadOnlyMany volume. Unused while autoscaling
# is on.
replicaCount: 1

autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  # Of resources.requests.cpu. Idle threads sleep, so CPU use follows the load.
  targetCPUUtilizationPercentage: 70

# The server takes its thread count and memory budget from these limits.
resources:
  requests: {cpu: "2", memory: 4Gi}
  limits: {cpu: "2", memory: 4Gi}

# The model store, which all replicas share.
storage:
  # ReadWriteOnce: one replica, on any storage class.
  # ReadWriteMany: any number of replicas, and an upload to one is served by all.
  # ReadOnlyMany: any number of replicas, serving an existing claim and refusing uploads.
  accessMode: ReadWriteOnce
  # A claim of your own, with that access mode. If empty, the chart makes one, which outlives it.
  existingClaim: ""
  size: 20Gi
  storageClassName: ""

# Serves a bucket in place of `storage`, with any number of replicas and no uploads.
s3:
  # Such as s3://bucket/models, or s3://https://minio.example.com:9000/bucket/models.
  url: ""
  region: ""
  # A Secret whose keys become variables, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
  credentialsSecret: ""
  # The source of the volume for each pod's copy of the bucket. Empty means an emptyDir.
  cacheVolume: {}

# A service account of your own, such as one that is bound to a role that may read the bucket.
serviceAccountName: ""

# Secrets that hold a token under the key "token".
auth:
  # For uploads and other changes. If empty, the chart makes one with a random token, because
  # without a token the server would trust any sidecar as a local user.
  adminTokenSecret: ""
  # If empty, inference needs no token.
  inferenceTokenSecret: ""

tls:
  # A kubernetes.io/tls Secret, for gRPC and REST. Renewals need no restart.
  secret: ""
  # Requires client certificates that the Secret's ca.crt has signed.
  requireClientCertificate: false

service:
  type: ClusterIP
  # ClientIP keeps each client on one pod, which sequences need.
  sessionAffinity: ""
  annotations: {}

# A Service balances connections, not calls. Clients reconnect this often, and so find new pods.
maxConnectionAgeSeconds: 60
# How long a stopping pod goes on serving while routers learn that it is unready.
drainSeconds: 5
# How long a new pod may take to start. It is unready, but not restarted, while its models load.
startupSeconds: 600

# Loads each model at its first request, and evicts the least recently used, so that the store may
# hold more than fits in resources.limits.memory.
onDemand:
  enabled: false
  # Models that each pod loads before it is ready.
  preload: []

# Logs a line for each call.
accessLog: false
tracing:
  # A collector's OTLP/HTTP URL, such as http://collector:4318/v1/traces. Empty turns tracing off.
  url: ""
  # One in this many calls without a traceparent is traced.
  rate: 1000

# Serves the built-in digit classifier too.
demo: false
# More flags of `onnxd serve`, such as --max-queue-size=64.
extraArgs: []

podDisruptionBudget:
  maxUnavailable: 1

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

podAnnotations: {}
nodeSelector: {}
tolerations: []
