rule_files: [../../deploy/prometheus/alerts.yaml]
tests:
  - name: a healthy daemon raises nothing
    interval: 1m
    input_series:
      - {series: 'up{job="turnkeep",instance="a"}', values: 1x30}
      - {series: 'turnkeep_request_seconds_count{instance="a",status="200"}', values: 0+1000x30}
      - {series: 'turnkeep_request_seconds_count{instance="a",status="503"}', values: 0+1x30}
      - {series: 'turnkeep_request_seconds_count{instance="a",status="429"}', values: 5x30}
      - {series: 'turnkeep_request_seconds_count{instance="a",status="507"}', values: 5x30}
      - {series: 'turnkeep_request_seconds_bucket{instance="a",route="append_message",le="0.01"}', values: 0+1000x30}
      - {series: 'turnkeep_request_seconds_bucket{instance="a",route="append_message",le="+Inf"}', values: 0+1000x30}
      - {series: 'turnkeep_oldest_uncovered_archive_age_seconds{instance="a"}', values: 20x30}
      - {series: 'turnkeep_model_calls_total{instance="a",outcome="ok"}', values: 0+9x30}
      - {series: 'turnkeep_model_calls_total{instance="a",outcome="failed"}', values: 0+1x30}
      - {series: 'turnkeep_degraded_total{instance="a"}', values: 2x30}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 20m, exp_samples: []}

  - name: a daemon in every kind of trouble raises every alert
    interval: 1m
    input_series:
      - {series: 'up{job="turnkeep",instance="a"}', values: 0x30}
      - {series: 'turnkeep_request_seconds_count{instance="a",status="200"}', values: 0+100x30}
      - {series: 'turnkeep_request_seconds_count{instance="a",status="507"}', values: 0+10x30}
      - {series: 'turnkeep_request_seconds_count{instance="a",status="429"}', values: 0+1x30}
      - {series: 'turnkeep_request_seconds_bucket{instance="a",route="append_messages",le="1"}', values: 0+50x30}
      - {series: 'turnkeep_request_seconds_bucket{instance="a",route="append_messages",le="+Inf"}', values: 0+100x30}
      - {series: 'turnkeep_oldest_uncovered_archive_age_seconds{instance="a"}', values: 2000+60x30}
      - {series: 'turnkeep_model_calls_total{instance="a",outcome="ok"}', values: 7x30}
      - {series: 'turnkeep_model_calls_total{instance="a",outcome="failed"}', values: 0+1x30}
      - {series: 'turnkeep_degraded_total{instance="a"}', values: 0+1x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing",instance="a"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="TurnkeepDown"}', value: 1}
          - {labels: '{alertname="TurnkeepDiskFull"}', value: 1}
          - {labels: '{alertname="TurnkeepErrors"}', value: 1}
          - {labels: '{alertname="TurnkeepOverloaded"}', value: 1}
          - {labels: '{alertname="TurnkeepSlowAppends"}', value: 1}
          - {labels: '{alertname="TurnkeepSummariesBehind"}', value: 1}
          - {labels: '{alertname="TurnkeepSummariserFailing"}', value: 1}
          - {labels: '{alertname="TurnkeepSummariesDegraded"}', value: 1}

  - name: the first refusal for a full disk is seen, and so is a job with no target
    interval: 1m
    input_series:
      - {series: 'turnkeep_request_seconds_count{instance="a",status="507"}', values: _x10 1x10}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="TurnkeepDiskFull"}', value: 1}
          - {labels: '{alertname="TurnkeepDown"}', value: 1}
