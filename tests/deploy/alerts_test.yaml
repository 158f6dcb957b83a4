# For `promtool test rules`: each alert fires on its fault, and stays quiet on a near miss.
rule_files: [../../deploy/monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'onnxd_ready{job="onnxd", instance="a"}', values: "1x5 0x10"}
      - {series: 'onnxd_ready{job="onnxd", instance="b"}', values: "0x15"}
    alert_rule_test:
      - {alertname: OnnxdUnavailable, eval_time: 5m}
      - alertname: OnnxdUnavailable
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No replica of onnxd is ready.}

  - interval: 1m
    input_series:
      - {series: 'onnxd_requests_total{model="bad", outcome="ok"}', values: "0+100x20"}
      - {series: 'onnxd_requests_total{model="bad", outcome="unavailable"}', values: "0+5x20"}
      - {series: 'onnxd_requests_total{model="good", outcome="ok"}', values: "0+100x20"}
      - {series: 'onnxd_requests_total{model="good", outcome="invalid"}', values: "0+50x20"}
      - {series: 'onnxd_queue_duration_seconds_bucket{model="bad", le="0.5"}', values: "0+90x20"}
      - {series: 'onnxd_queue_duration_seconds_bucket{model="bad", le="1"}', values: "0+100x20"}
      - {series: 'onnxd_queue_duration_seconds_bucket{model="bad", le="+Inf"}', values: "0+100x20"}
      - {series: 'onnxd_queue_duration_seconds_bucket{model="good", le="0.5"}', values: "0+100x20"}
      - {series: 'onnxd_queue_duration_seconds_bucket{model="good", le="+Inf"}', values: "0+100x20"}
    alert_rule_test:
      - alertname: OnnxdFailingRequests
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, model: bad}
            exp_annotations: {summary: Over 1% of requests to bad fail or are turned away.}
      - alertname: OnnxdSlowQueue
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, model: bad}
            exp_annotations: {summary: Requests to bad wait over 0.5 s for a thread. Add replicas.}

  - interval: 1m
    input_series:
      - {series: 'onnxd_ready{instance="a"}', values: "1x20"}
      - {series: 'onnxd_ready{instance="b"}', values: "1x20"}
      - {series: 'onnxd_ready{instance="starting"}', values: "0x20"}
      - {series: 'onnxd_memory_used_bytes{instance="a"}', values: "95x20"}
      - {series: 'onnxd_memory_used_bytes{instance="b"}', values: "85x20"}
      - {series: 'onnxd_memory_budget_bytes{instance="a"}', values: "100x20"}
      - {series: 'onnxd_memory_budget_bytes{instance="b"}', values: "100x20"}
      - {series: 'onnxd_model_load_failing{instance="a"}', values: "1x20"}
      - {series: 'onnxd_model_load_failing{instance="b"}', values: "0x20"}
      - {series: 'onnxd_rows_total{instance="a", model="both", version="1"}', values: "0x20"}
      - {series: 'onnxd_rows_total{instance="b", model="both", version="1"}', values: "0x20"}
      - {series: 'onnxd_rows_total{instance="b", model="one", version="2"}', values: "0x20"}
    alert_rule_test:
      - alertname: OnnxdMemoryNearBudget
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: a will soon refuse uploads and large requests.}
      - alertname: OnnxdModelFailsToLoad
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "A stored model fails to load on a. `onnxd models` says why."}
      - alertname: OnnxdReplicasDisagree
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, model: one, version: "2"}
            exp_annotations: {summary: Only some replicas serve version 2 of one.}
