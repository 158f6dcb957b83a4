apiVersion: v1
kind: Service
metadata:
  {{- include "onnxd.metadata" . | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  {{- with .Values.service.sessionAffinity }}
  sessionAffinity: {{ . }}
  {{- end }}
  selector:
    {{- include "onnxd.labels" . | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc}
---
# Metrics need no token, so they stay inside the cluster whatever the type of the Service above.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "onnxd.name" . }}-metrics
  labels:
    {{- include "onnxd.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector:
    {{- include "onnxd.labels" . | nindent 4 }}
  ports:
    - {name: metrics, port: 8002, targetPort: metrics}
