{{- include "onnxd.validate" . -}}
{{- $readOnly := eq .Values.storage.accessMode "ReadOnlyMany" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "onnxd.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicaCount }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      {{- include "onnxd.labels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "onnxd.labels" . | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- with .Values.serviceAccountName }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      automountServiceAccountToken: false
      # Service links would set ONNXD_* variables, which the server reads as settings.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 25 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: onnxd
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [onnxd]
          args:
            - serve
            {{- if .Values.s3.url }}
            - {{ printf "--model-repository=%s" .Values.s3.url | quote }}
            - --cache-folder=/cache
            {{- else }}
            - --model-repository=/models
            {{- end }}
            - --require-model
            - --log-format=json
            - --max-connection-age-seconds={{ .Values.maxConnectionAgeSeconds }}
            - --drain-seconds={{ .Values.drainSeconds }}
            - --admin-token-file=/secrets/admin/token
            {{- if .Values.auth.inferenceTokenSecret }}
            - --inference-token-file=/secrets/inference/token
            {{- end }}
            {{- if .Values.tls.secret }}
            - --tls-cert-file=/secrets/tls/tls.crt
            - --tls-key-file=/secrets/tls/tls.key
            {{- end }}
            {{- if .Values.tls.requireClientCertificate }}
            - --tls-client-ca-file=/secrets/tls/ca.crt
            {{- end }}
            {{- if .Values.onDemand.enabled }}
            - --model-control-mode=on-demand
            {{- range .Values.onDemand.preload }}
            - {{ print "--load-model=" . | quote }}
            {{- end }}
            {{- end }}
            {{- if .Values.accessLog }}
            - --access-log
            {{- end }}
            {{- if .Values.tracing.url }}
            - {{ print "--trace-config=opentelemetry,url=" .Values.tracing.url | quote }}
            - --trace-config=rate={{ int64 .Values.tracing.rate }}
            {{- end }}
            {{- if .Values.demo }}
            - --demo
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- with .Values.s3.region }}
          env:
            - {name: AWS_REGION, value: {{ quote . }}}
          {{- end }}
          {{- with .Values.s3.credentialsSecret }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          # The metrics port answers probes without TLS, for which the kubelet has no certificate.
          # A pod without a model is unready, but must live on to take the first upload.
          startupProbe:
            httpGet: {path: /v2/health/live, port: metrics}
            periodSeconds: 1
            failureThreshold: {{ .Values.startupSeconds }}
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /v2/health/live, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          {{- $secrets := dict "admin" (include "onnxd.adminSecret" .) "inference" .Values.auth.inferenceTokenSecret "tls" .Values.tls.secret }}
          volumeMounts:
            {{- if .Values.s3.url }}
            - {name: cache, mountPath: /cache}
            {{- else }}
            - {name: models, mountPath: /models, readOnly: {{ $readOnly }}}
            {{- end }}
            - {name: tmp, mountPath: /tmp}
            {{- range $name, $secret := $secrets }}
            {{- if $secret }}
            - {name: {{ $name }}, mountPath: /secrets/{{ $name }}, readOnly: true}
            {{- end }}
            {{- end }}
      volumes:
        {{- if .Values.s3.url }}
        - name: cache
          {{- .Values.s3.cacheVolume | default (dict "emptyDir" dict) | toYaml | nindent 10 }}
        {{- else }}
        - name: models
          persistentVolumeClaim:
            claimName: {{ .Values.storage.existingClaim | default (include "onnxd.name" .) }}
            readOnly: {{ $readOnly }}
        {{- end }}
        - {name: tmp, emptyDir: {}}
        {{- range $name, $secret := $secrets }}
        {{- if $secret }}
        - {name: {{ $name }}, secret: {secretName: {{ $secret }}}}
        {{- end }}
        {{- end }}
      {{- if and (eq .Values.storage.accessMode "ReadWriteOnce") (not .Values.s3.url) }}
      # In a rollout the new pod starts beside the old one, on the node that has the volume.
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  {{- include "onnxd.labels" . | nindent 18 }}
      {{- else }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "onnxd.labels" . | nindent 14 }}
      {{- end }}
      {{- with pick .Values "imagePullSecrets" "nodeSelector" "tolerations" }}
      {{- range $field, $value := . }}
      {{- if $value }}
      {{ $field }}:
        {{- toYaml $value | nindent 8 }}
      {{- end }}
      {{- end }}
      {{- end }}
