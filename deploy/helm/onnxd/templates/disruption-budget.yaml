apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "onnxd.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.podDisruptionBudget.maxUnavailable }}
  selector:
    matchLabels:
      {{- include "onnxd.labels" . | nindent 6 }}
