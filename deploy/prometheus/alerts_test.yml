# promtool test rules deploy/prometheus/alerts_test.yml
# A sample a minute. Each alert is quiet in a healthy or passing state, and fires once the fault has lasted.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - series: 'up{job="dcn", instance="a"}'
        values: 1x20 0x40
    alert_rule_test:
      - {alertname: DcnDown, eval_time: 20m}
      - alertname: DcnDown
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: critical, job: dcn, instance: a}
            exp_annotations: {summary: "The service cannot be scraped."}
  - interval: 1m
    input_series:
      - series: 'dcn_worker_version{job="dcn", instance="a", worker="0"}'
        values: 3x60
      - series: 'dcn_worker_version{job="dcn", instance="a", worker="1"}'
        values: 3x18 0 3 0x40
    alert_rule_test:
      - {alertname: DcnNotReady, eval_time: 20m}
      - alertname: DcnNotReady
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: critical, job: dcn, instance: a}
            exp_annotations: {summary: "A worker has no version to serve."}
  - interval: 1m
    input_series:
      - series: 'dcn_requests_total{job="dcn", instance="a", route="/predict", status="200"}'
        values: 0+6000x60
      - series: 'dcn_requests_total{job="dcn", instance="a", route="/predict", status="500"}'
        values: 0+1x20 620+600x40
    alert_rule_test:
      - {alertname: DcnErrors, eval_time: 20m}
      - alertname: DcnErrors
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: critical, job: dcn}
            exp_annotations: {summary: "Requests are failing inside the service."}
  - interval: 1m
    input_series:
      - series: 'dcn_requests_total{job="dcn", instance="a", route="/predict", status="200"}'
        values: 0+6000x60
      - series: 'dcn_requests_total{job="dcn", instance="a", route="/predict", status="503"}'
        values: 0+1x20 620+600x40
    alert_rule_test:
      - {alertname: DcnOverloaded, eval_time: 20m}
      - alertname: DcnOverloaded
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: critical, job: dcn, status: "503"}
            exp_annotations: {summary: "Requests are being turned away."}
  - interval: 1m
    input_series:
      - series: 'dcn_requests_total{job="dcn", instance="a", route="/predict", status="200"}'
        values: 0+6000x60
      - series: 'dcn_requests_total{job="dcn", instance="a", route="/predict", status="422"}'
        values: 0+1x20 620+600x40
    alert_rule_test:
      - {alertname: DcnBadRequests, eval_time: 20m}
      - alertname: DcnBadRequests
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, job: dcn}
            exp_annotations: {summary: "A caller is sending requests that cannot be scored."}
  - interval: 1m
    input_series:
      - series: 'dcn_request_seconds_bucket{job="dcn", instance="a", route="/predict", le="0.01"}'
        values: 0+100x20 2090+90x40
      - series: 'dcn_request_seconds_bucket{job="dcn", instance="a", route="/predict", le="0.1"}'
        values: 0+100x60
      - series: 'dcn_request_seconds_bucket{job="dcn", instance="a", route="/predict", le="+Inf"}'
        values: 0+100x60
    alert_rule_test:
      - {alertname: DcnSlow, eval_time: 20m}
      - alertname: DcnSlow
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, job: dcn}
            exp_annotations: {summary: "The p99 of /predict is above 50 ms."}
  - interval: 1m
    input_series:
      - series: 'dcn_worker_restarts_total{job="dcn", instance="a"}'
        values: 0x40 1x20
    alert_rule_test:
      - {alertname: DcnWorkersRestarting, eval_time: 20m}
      - alertname: DcnWorkersRestarting
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, job: dcn, instance: a}
            exp_annotations: {summary: "A worker died and was replaced."}
  - interval: 1m
    input_series:
      - series: 'dcn_model_faults{job="dcn", instance="a", kind="version"}'
        values: 0x10 1x50
    alert_rule_test:
      - {alertname: DcnVersionRefused, eval_time: 20m}
      - alertname: DcnVersionRefused
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, job: dcn, instance: a, kind: version}
            exp_annotations: {summary: "A version that should serve is incomplete, damaged or too new."}
  - interval: 1m
    input_series:
      - series: 'dcn_model_faults{job="dcn", instance="a", kind="rollout"}'
        values: 0x20 1x40
    alert_rule_test:
      - {alertname: DcnRolloutUnreadable, eval_time: 20m}
      - alertname: DcnRolloutUnreadable
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: critical, job: dcn, instance: a, kind: rollout}
            exp_annotations: {summary: "rollout.toml cannot be read, so a restarted server would not become ready."}
  - interval: 1m
    input_series:
      - series: 'dcn_reloads_total{job="dcn", instance="a", result="loaded"}'
        values: 0+1x60
      - series: 'dcn_reloads_total{job="dcn", instance="a", result="altered"}'
        values: 0x40 1x20
    alert_rule_test:
      - {alertname: DcnVersionAltered, eval_time: 20m}
      - alertname: DcnVersionAltered
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, job: dcn, instance: a, result: altered}
            exp_annotations: {summary: "Something wrote to the files of a loaded version."}
  - interval: 1m
    input_series:
      - series: 'dcn_worker_version{job="dcn", instance="a", worker="0"}'
        values: 3x15 4x45
      - series: 'dcn_worker_version{job="dcn", instance="b", worker="0"}'
        values: 3x60
    alert_rule_test:
      - {alertname: DcnVersionsDiffer, eval_time: 20m}
      - alertname: DcnVersionsDiffer
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, job: dcn}
            exp_annotations: {summary: "Workers or replicas serve different versions."}
  - interval: 1m
    input_series:
      - series: 'dcn_model_created_timestamp_seconds{job="dcn", instance="a", role="active"}'
        values: -178800x60
      - series: 'dcn_model_created_timestamp_seconds{job="dcn", instance="a", role="previous"}'
        values: -900000x60
    alert_rule_test:
      - {alertname: DcnModelStale, eval_time: 20m}
      - alertname: DcnModelStale
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, job: dcn}
            exp_annotations: {summary: "Two nightly versions have not gone live."}
  - interval: 1m
    input_series:
      - series: 'dcn_candidates_sum{job="dcn", instance="a", role="active"}'
        values: 0+1000x60
      - series: 'dcn_feature_values_total{job="dcn", instance="a", role="active", feature="country", state="unknown"}'
        values: 0+10x20 700+500x40
      - series: 'dcn_feature_training_rate{job="dcn", instance="a", role="active", feature="country", state="unknown"}'
        values: 0.01x60
      - series: 'dcn_feature_values_total{job="dcn", instance="a", role="active", feature="user_id", state="unknown"}'
        values: 0+420x60
      - series: 'dcn_feature_training_rate{job="dcn", instance="a", role="active", feature="user_id", state="unknown"}'
        values: 0.4x60
    alert_rule_test:
      - {alertname: DcnFeatureDrift, eval_time: 20m}
      - alertname: DcnFeatureDrift
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, job: dcn, role: active, feature: country, state: unknown}
            exp_annotations: {summary: "The unknown rate of country is far from its rate in training."}
  - interval: 1m
    input_series:
      - series: 'dcn_score_count{job="dcn", instance="a", role="active"}'
        values: 0+1000x1500
      - series: 'dcn_score_sum{job="dcn", instance="a", role="active"}'
        values: 0+100x1460 146050+50x40
    alert_rule_test:
      - {alertname: DcnScoreShift, eval_time: 1460m}
      - alertname: DcnScoreShift
        eval_time: 1490m
        exp_alerts:
          - exp_labels: {severity: warning, job: dcn, role: active}
            exp_annotations: {summary: "The mean score is far from what it was a day ago."}
  - interval: 1m
    input_series:
      - series: 'dcn_score_count{job="dcn", instance="a", role="active"}'
        values: 0+1000x60
      - series: 'dcn_score_sum{job="dcn", instance="a", role="active"}'
        values: 0+100x60
      - series: 'dcn_score_count{job="dcn", instance="a", role="canary"}'
        values: 0+100x60
      - series: 'dcn_score_sum{job="dcn", instance="a", role="canary"}'
        values: 0+10x20 213+13x40
    alert_rule_test:
      - {alertname: DcnCanaryDisagrees, eval_time: 20m}
      - alertname: DcnCanaryDisagrees
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, job: dcn}
            exp_annotations: {summary: "The canary's mean score is far from the active version's."}
  - interval: 1m
    input_series:
      - series: 'dcn_request_log_total{job="dcn", instance="a", result="written"}'
        values: 0+60x60
      - series: 'dcn_request_log_total{job="dcn", instance="a", result="failed"}'
        values: 0x20 5+5x40
    alert_rule_test:
      - {alertname: DcnRequestLogLosing, eval_time: 20m}
      - alertname: DcnRequestLogLosing
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, job: dcn, instance: a}
            exp_annotations: {summary: "Sampled requests are not reaching the request log."}
