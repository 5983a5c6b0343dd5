rule_files: [alerts.yaml]
evaluation_interval: 1h
tests:
  - name: a pool whose schedule has stopped
    interval: 5m
    input_series:
      - {series: 'gpuwb_pool_last_test_timestamp_seconds{pool="old"}', values: 1x2700}
      - {series: 'gpuwb_pool_last_test_timestamp_seconds{pool="swept"}', values: 0+300x2700}
    alert_rule_test:
      - {eval_time: 8d, alertname: GpuwbPoolNotTested, exp_alerts: []}
      - eval_time: 9d1h
        alertname: GpuwbPoolNotTested
        exp_alerts:
          - exp_labels: {severity: warning, pool: old}
            exp_annotations: {summary: 'No node of pool "old" has been tested for eight days. Check its schedule.'}
