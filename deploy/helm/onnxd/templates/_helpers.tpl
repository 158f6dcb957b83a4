{{- define "onnxd.name" -}}
{{ ternary .Release.Name (printf "%s-onnxd" .Release.Name) (contains "onnxd" .Release.Name) }}
{{- end }}

{{- define "onnxd.labels" -}}
app.kubernetes.io/name: onnxd
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "onnxd.metadata" -}}
name: {{ include "onnxd.name" . }}
labels:
  {{- include "onnxd.labels" . | nindent 2 }}
{{- end }}

{{- define "onnxd.adminSecret" -}}
{{ .Values.auth.adminTokenSecret | default (printf "%s-admin" (include "onnxd.name" .)) }}
{{- end }}

{{/* Refuses values under which replicas would serve different models, or that cannot work. */}}
{{- define "onnxd.validate" -}}
{{- $mode := .Values.storage.accessMode }}
{{- $several := or .Values.autoscaling.enabled (gt (int .Values.replicaCount) 1) }}
{{- if not (has $mode (list "ReadWriteOnce" "ReadWriteMany" "ReadOnlyMany")) }}
  {{- fail (printf "storage.accessMode must be ReadWriteOnce, ReadWriteMany or ReadOnlyMany, but is %q" $mode) }}
{{- end }}
{{- if and .Values.s3.url (not (hasPrefix "s3://" .Values.s3.url)) }}
  {{- fail "s3.url must start with s3://" }}
{{- end }}
{{- if and $several (eq $mode "ReadWriteOnce") (not .Values.s3.url) }}
  {{- fail "several replicas must share one store: set storage.accessMode to ReadWriteMany or ReadOnlyMany" }}
{{- end }}
{{- if and (eq $mode "ReadOnlyMany") (not .Values.storage.existingClaim) }}
  {{- fail "a new ReadOnlyMany volume would stay empty: set storage.existingClaim" }}
{{- end }}
{{- if and .Values.tls.requireClientCertificate (not .Values.tls.secret) }}
  {{- fail "tls.requireClientCertificate needs tls.secret" }}
{{- end }}
{{- if and .Values.autoscaling.enabled (not (dig "requests" "cpu" "" (.Values.resources | default dict))) }}
  {{- fail "autoscaling needs resources.requests.cpu" }}
{{- end }}
{{- $arguments := join " " .Values.extraArgs }}
{{- with regexFind "--(model[-_](repository|store|path)|config)\\b" $arguments }}
  {{- fail (printf "extraArgs may not hold %s, which could take a replica off the shared store" .) }}
{{- end }}
{{- with and $several (regexFind "--(model-control-mode[= ](none|explicit)|[a-z_-]*poll[a-z_-]*[= ][0.]+( |$))" $arguments) }}
  {{- fail (printf "extraArgs may not hold %s with several replicas: they agree by polling the store" (trim .)) }}
{{- end }}
{{- end }}
