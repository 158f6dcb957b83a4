{{- if not .Values.auth.adminTokenSecret -}}
{{- $name := include "onnxd.adminSecret" . -}}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels:
    {{- include "onnxd.labels" . | nindent 4 }}
data:
  {{- /* An upgrade keeps the token. */}}
  token: {{ lookup "v1" "Secret" .Release.Namespace $name | dig "data" "token" (randAlphaNum 40 | b64enc) }}
{{- end }}
