rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a failure alerts for an hour, and passes never do
    interval: 1m
    input_series:
      - {series: 'gpuwb_tests_total{verdict="fail"}', values: 0x90 1x90}
      - {series: 'gpuwb_tests_total{verdict="pass"}', values: 0+1x180}
    alert_rule_test:
      - {eval_time: 80m, alertname: GpuwbTestFailed, exp_alerts: []}
      - eval_time: 95m
        alertname: GpuwbTestFailed
        exp_alerts:
          - exp_labels: {severity: critical, verdict: fail}
            exp_annotations:
              summary: "An automatic GPU test ended in fail. `gpuwb history` says which GPU."
      - {eval_time: 170m, alertname: GpuwbTestFailed, exp_alerts: []}
  - name: a timeout before the first scrape
    interval: 1m
    input_series:
      - {series: 'gpuwb_tests_total{verdict="timeout"}', values: 1x90}
    alert_rule_test:
      - eval_time: 2m
        alertname: GpuwbTestFailed
        exp_alerts:
          - exp_labels: {severity: critical, verdict: timeout}
            exp_annotations:
              summary: "An automatic GPU test ended in timeout. `gpuwb history` says which GPU."
      - {eval_time: 70m, alertname: GpuwbTestFailed, exp_alerts: []}
  - name: a watcher that loses the API server
    interval: 1m
    input_series:
      - {series: 'gpuwb_last_poll_timestamp_seconds', values: 0+60x30 1800x30}
    alert_rule_test:
      - {eval_time: 30m, alertname: GpuwbWatcherBlind, exp_alerts: []}
      - eval_time: 50m
        alertname: GpuwbWatcherBlind
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "No watcher is reading GPU health, so the other alerts are silent. Run `gpuwb doctor`."
  - name: no watcher
    interval: 1m
    input_series: []
    alert_rule_test:
      - {eval_time: 5m, alertname: GpuwbWatcherBlind, exp_alerts: []}
      - eval_time: 15m
        alertname: GpuwbWatcherBlind
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "No watcher is reading GPU health, so the other alerts are silent. Run `gpuwb doctor`."
  - name: unhealthy GPUs
    interval: 1m
    input_series:
      - {series: 'gpuwb_gpus{state="unhealthy"}', values: 2x20}
    alert_rule_test:
      - {eval_time: 10m, alertname: GpuwbGpuUnhealthy, exp_alerts: []}
      - eval_time: 20m
        alertname: GpuwbGpuUnhealthy
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "Unhealthy GPUs: 2. `gpuwb health` lists them."
  - name: a silent exporter
    interval: 1m
    input_series:
      - {series: 'gpuwb_gpus{state="unknown"}', values: 2x40}
    alert_rule_test:
      - {eval_time: 20m, alertname: GpuwbHealthUnknown, exp_alerts: []}
      - eval_time: 40m
        alertname: GpuwbHealthUnknown
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "GPUs whose health cannot be read: 2. Run `gpuwb doctor`."
  - name: an image that will not pull
    interval: 1m
    input_series:
      - {series: 'gpuwb_tests_total{verdict="error"}', values: 0x10 1x10}
    alert_rule_test:
      - {eval_time: 5m, alertname: GpuwbTestsCannotRun, exp_alerts: []}
      - eval_time: 15m
        alertname: GpuwbTestsCannotRun
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "Automatic tests end in error, which is no fault of a GPU. Run `gpuwb doctor`."
  - name: a tenant that holds a sick GPU
    interval: 1m
    input_series:
      - {series: 'gpuwb_nodes_waiting', values: 1x370}
    alert_rule_test:
      - {eval_time: 5h, alertname: GpuwbTestOverdue, exp_alerts: []}
      - eval_time: 365m
        alertname: GpuwbTestOverdue
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "An unhealthy GPU has waited six hours for its test. The watcher's log says for whom."
  - name: a storm
    interval: 1m
    input_series:
      - {series: 'gpuwb_nodes_held_back', values: 0x10 30x10}
    alert_rule_test:
      - {eval_time: 10m, alertname: GpuwbHoldingBack, exp_alerts: []}
      - eval_time: 20m
        alertname: GpuwbHoldingBack
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "So many nodes turned unhealthy at once that the watcher suspects the exporters."
  - name: a broken edit, then its repair
    interval: 1m
    input_series:
      - {series: 'gpuwb_config_broken', values: 1x10 0x10}
    alert_rule_test:
      - eval_time: 8m
        alertname: GpuwbConfigBroken
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "The test configuration is broken, and the last good one is in use."
      - {eval_time: 15m, alertname: GpuwbConfigBroken, exp_alerts: []}
  - name: one alert for each GPU, from any number of watchers, and a failure takes the place of being unhealthy
    interval: 1m
    input_series:
      - {series: 'gpuwb_gpu_unhealthy{node="a1",gpu="3",uuid="U",pod="w1"}', values: 1x60}
      - {series: 'gpuwb_gpu_failed{node="a1",gpu="3",uuid="U",pod="w1"}', values: _x30 1x10 stale}
      - {series: 'gpuwb_gpu_failed{node="a1",gpu="3",uuid="U",pod="w2"}', values: _x30 1x10 stale}
    alert_rule_test:
      - {eval_time: 20m, alertname: GpuwbGpuFailed, exp_alerts: []}
      - eval_time: 20m
        alertname: GpuwbGpuStaysUnhealthy
        exp_alerts:
          - exp_labels: {severity: warning, node: a1, gpu: "3", uuid: U}
            exp_annotations: {summary: "GPU 3 of node a1 is unhealthy. See `gpuwb triage a1`."}
      - {eval_time: 35m, alertname: GpuwbGpuStaysUnhealthy, exp_alerts: []}
      - eval_time: 43m
        alertname: GpuwbGpuFailed
        exp_alerts:
          - exp_labels: {severity: critical, node: a1, gpu: "3", uuid: U}
            exp_annotations: {summary: "GPU 3 of node a1 has failed. See `gpuwb triage a1`."}
      - {eval_time: 50m, alertname: GpuwbGpuFailed, exp_alerts: []}
  - name: a receiver that stays down, and a budget that cannot be kept
    interval: 1m
    input_series:
      - {series: gpuwb_receivers_failing, values: 1x5 0x5 1x90}
      - {series: gpuwb_etcd_bytes, values: 90x10 110x90}
      - {series: gpuwb_etcd_budget_bytes, values: 100x100}
    alert_rule_test:
      - {eval_time: 20m, alertname: GpuwbCannotNotify, exp_alerts: []}
      - {eval_time: 65m, alertname: GpuwbOverEtcdBudget, exp_alerts: []}
      - eval_time: 80m
        alertname: GpuwbCannotNotify
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "A receiver of notifications is down or refuses them. Run `gpuwb doctor`."}
      - eval_time: 80m
        alertname: GpuwbOverEtcdBudget
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "gpuwb's objects take more of etcd than their budget. The watcher's log says why."
