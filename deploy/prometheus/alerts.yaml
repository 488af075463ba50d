# For a scrape job named turnkeep, of each daemon's own /metrics.
groups:
  - name: turnkeep
    rules:
      - alert: TurnkeepDown
        expr: up{job="turnkeep"} == 0 or absent(up{job="turnkeep"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A daemon does not answer, and no other serves its users.
      - alert: TurnkeepDiskFull
        # The second half sees the first refusal, which starts its series at 1.
        expr: |
          sum by (instance) (
            increase(turnkeep_request_seconds_count{status="507"}[5m]) > 0
            or turnkeep_request_seconds_count{status="507"} unless turnkeep_request_seconds_count{status="507"} offset 5m
          )
        labels: {severity: critical}
        annotations:
          summary: Writes are refused for lack of space or inodes. Free some; no restart is needed.
      - alert: TurnkeepErrors
        expr: |
          sum by (instance) (rate(turnkeep_request_seconds_count{status=~"5.."}[5m]))
            / sum by (instance) (rate(turnkeep_request_seconds_count[5m])) > 0.01
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of requests fail. Read the log.
      - alert: TurnkeepOverloaded
        expr: sum by (instance) (rate(turnkeep_request_seconds_count{status="429"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests are turned away because too many are waiting.
      - alert: TurnkeepSlowAppends
        expr: |
          histogram_quantile(0.99,
            sum by (instance, le) (rate(turnkeep_request_seconds_bucket{route=~"append_messages?"}[5m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One append in a hundred takes over half a second. Look at the disk's latency and the CPU.
      - alert: TurnkeepSummariesBehind
        expr: turnkeep_oldest_uncovered_archive_age_seconds > 1800
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: An archive has waited half an hour for its overview. Nothing is lost, but contexts are longer.
      - alert: TurnkeepSummariserFailing
        expr: |
          sum by (instance) (rate(turnkeep_model_calls_total{outcome="failed"}[5m]))
            / sum by (instance) (rate(turnkeep_model_calls_total[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Most calls to the summariser fail. GET /ready, with a key, gives the last error.
      - alert: TurnkeepSummariesDegraded
        expr: increase(turnkeep_degraded_total[1h]) > 0
        labels: {severity: info}
        annotations:
          summary: The built-in summariser stood in for the model. Retry from that archive once the model is mended.
