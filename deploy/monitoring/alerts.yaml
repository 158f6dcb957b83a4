# Prometheus rules for a scrape job named "onnxd". For the Prometheus Operator, put `groups` under
# the `spec` of a PrometheusRule.
groups:
  - name: onnxd
    rules:
      - alert: OnnxdUnavailable
        expr: absent(onnxd_ready{job="onnxd"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica of onnxd is ready.

      - alert: OnnxdFailingRequests
        # A client's own mistakes and cancellations do not count.
        expr: |
          sum by (model) (rate(onnxd_requests_total{outcome=~"error|exhausted|timeout|unavailable"}[5m]))
            / sum by (model) (rate(onnxd_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 1% of requests to {{ $labels.model }} fail or are turned away."

      - alert: OnnxdSlowQueue
        expr: |
          histogram_quantile(0.99,
            sum by (model, le) (rate(onnxd_queue_duration_seconds_bucket[5m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests to {{ $labels.model }} wait over 0.5 s for a thread. Add replicas."

      - alert: OnnxdMemoryNearBudget
        expr: onnxd_memory_used_bytes / onnxd_memory_budget_bytes > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} will soon refuse uploads and large requests."

      - alert: OnnxdModelFailsToLoad
        expr: onnxd_model_load_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A stored model fails to load on {{ $labels.instance }}. `onnxd models` says why."

      - alert: OnnxdReplicasDisagree
        expr: |
          count by (namespace, service, model, version) (onnxd_rows_total and on (instance) onnxd_ready == 1)
            < on (namespace, service) group_left count by (namespace, service) (onnxd_ready == 1)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Only some replicas serve version {{ $labels.version }} of {{ $labels.model }}."
