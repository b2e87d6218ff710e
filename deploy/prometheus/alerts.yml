# docs/operations.md says what to do about each alert. Each model is one job.
groups:
  - name: dcn
    rules:
      - record: dcn:feature_rate:5m
        expr: >
          sum by (job, role, feature, state) (rate(dcn_feature_values_total[5m]))
          / on (job, role) group_left ()
          (sum by (job, role) (rate(dcn_candidates_sum[5m])) > 1)
      - record: dcn:feature_rate_over_training:5m
        expr: dcn:feature_rate:5m - max by (job, role, feature, state) (dcn_feature_training_rate)
      - record: dcn:mean_score:5m
        expr: >
          sum by (job, role) (rate(dcn_score_sum[5m]))
          / (sum by (job, role) (rate(dcn_score_count[5m])) > 1)
      - record: dcn:reply_share:5m
        expr: >
          sum by (job, status) (rate(dcn_requests_total{route!~"/health.*|/metrics"}[5m]))
          / on (job) group_left ()
          (sum by (job) (rate(dcn_requests_total{route!~"/health.*|/metrics"}[5m])) > 0)

      - alert: DcnDown
        expr: up{job=~"dcn.*"} == 0 or absent(up{job=~"dcn.*"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The service cannot be scraped."
      - alert: DcnNotReady
        expr: min by (job, instance) (dcn_worker_version) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "A worker has no version to serve."
      - alert: DcnErrors
        expr: sum by (job) (dcn:reply_share:5m{status=~"5..", status!="503"}) > 0.001
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Requests are failing inside the service."
      - alert: DcnOverloaded
        expr: dcn:reply_share:5m{status="503"} > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Requests are being turned away."
      - alert: DcnBadRequests
        expr: sum by (job) (dcn:reply_share:5m{status=~"4.."}) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A caller is sending requests that cannot be scored."
      - alert: DcnSlow
        expr: >
          histogram_quantile(0.99, sum by (job, le) (rate(dcn_request_seconds_bucket{route="/predict"}[5m])))
          > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The p99 of /predict is above 50 ms."
      - alert: DcnWorkersRestarting
        expr: increase(dcn_worker_restarts_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A worker died and was replaced."

      - alert: DcnVersionRefused
        expr: dcn_model_faults{kind="version"} > 0
        for: 15m # time for a copy to finish
        labels: {severity: warning}
        annotations:
          summary: "A version that should serve is incomplete, damaged or too new."
      - alert: DcnRolloutUnreadable
        expr: dcn_model_faults{kind="rollout"} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "rollout.toml cannot be read, so a restarted server would not become ready."
      - alert: DcnVersionAltered
        expr: increase(dcn_reloads_total{result="altered"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Something wrote to the files of a loaded version."
      - alert: DcnVersionsDiffer
        expr: max by (job) (dcn_worker_version > 0) != min by (job) (dcn_worker_version > 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Workers or replicas serve different versions."
      - alert: DcnModelStale
        expr: time() - min by (job) (dcn_model_created_timestamp_seconds{role="active"}) > 50 * 3600
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Two nightly versions have not gone live."

      - alert: DcnFeatureDrift
        expr: >
          dcn:feature_rate_over_training:5m{role=~"active|canary"} > 0.15
          or dcn:feature_rate_over_training:5m{role=~"active|canary", state="missing"} < -0.15
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.state }} rate of {{ $labels.feature }} is far from its rate in training."
      - alert: DcnScoreShift
        # Against yesterday and not training: a log holds the ads that won, which outscore the candidates.
        expr: >
          abs(ln(dcn:mean_score:5m{role="active"} / dcn:mean_score:5m{role="active"} offset 1d)) > 0.3
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The mean score is far from what it was a day ago."
      - alert: DcnCanaryDisagrees
        expr: abs(ln(dcn:mean_score:5m{role="canary"} / on (job) dcn:mean_score:5m{role="active"})) > 0.15
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The canary's mean score is far from the active version's."
      - alert: DcnRequestLogLosing
        expr: sum by (job, instance) (rate(dcn_request_log_total{result!="written"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Sampled requests are not reaching the request log."
