{{- if not (or .Values.storage.existingClaim .Values.s3.url) -}}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "onnxd.metadata" . | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ .Values.storage.accessMode }}]
  {{- with .Values.storage.storageClassName }}
  storageClassName: {{ . }}
  {{- end }}
  resources:
    requests:
      storage: {{ .Values.storage.size }}
{{- end }}
