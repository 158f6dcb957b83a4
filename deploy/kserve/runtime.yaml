# Makes onnxd KServe's runtime for ONNX models in one namespace. For the whole cluster, change the
# kind to ClusterServingRuntime.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: onnxd
spec:
  annotations:
    prometheus.kserve.io/port: "8002"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    # The highest priority wins: Triton's runtime has 1, and OpenVINO Model Server's 2.
    - {name: onnx, version: "1", autoSelect: true, priority: 3}
  protocolVersions: [v2, grpc-v2]
  containers:
    - name: kserve-container
      image: onnxd:0.1.0  # Where you pushed the result of `make image`.
      command: [onnxd]
      args:
        - serve
        - --model-repository=/mnt/models
        - --model_name={{.Name}}
        - --require-model
        - --http-port=8080
        - --grpc-port=9000
        - --max-connection-age-seconds=60
        - --log-format=json
      startupProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
        periodSeconds: 1
        failureThreshold: 600
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
        periodSeconds: 2
      livenessProbe:
        httpGet: {path: /v2/health/live, port: 8080}
        timeoutSeconds: 5
      resources:
        requests: {cpu: "1", memory: 2Gi}
        limits: {cpu: "1", memory: 2Gi}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        runAsNonRoot: true
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
