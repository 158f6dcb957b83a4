# Every option of the chart, turned on.
image: {repository: registry.example/onnxd, tag: "1.2"}
imagePullSecrets: [{name: pull}]
autoscaling: {enabled: true}
storage: {accessMode: ReadWriteMany, storageClassName: shared}
auth: {adminTokenSecret: admin, inferenceTokenSecret: inference}
tls: {secret: certificate, requireClientCertificate: true}
service: {type: LoadBalancer, annotations: {team: search}}
onDemand: {enabled: true, preload: ["*"]}
accessLog: true
# At the rate 0 a pod that a test starts has nothing to send.
tracing: {url: "http://collector.example:4318/v1/traces", rate: 0}
demo: true
extraArgs: [--max-queue-size=64]
serviceMonitor: {enabled: true, labels: {release: prometheus}}
podAnnotations: {team: search}
nodeSelector: {kubernetes.io/arch: amd64}
tolerations: [{key: inference, operator: Exists}]
