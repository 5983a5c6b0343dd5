# Prometheus alert rules for the watcher's metrics. `promtool test rules deploy/*_test.yaml` tests them.
groups:
  - name: gpuwb
    rules:
      - alert: GpuwbTestFailed
        # The second part is for a test that fails before a new watcher is first scraped.
        expr: |
          sum by (verdict) (
            increase(gpuwb_tests_total{verdict=~"fail|timeout"}[1h]) > 0
            or (gpuwb_tests_total{verdict=~"fail|timeout"} > 0 unless gpuwb_tests_total offset 1h)
          )
        labels: {severity: critical}
        annotations:
          summary: An automatic GPU test ended in {{ $labels.verdict }}. `gpuwb history` says which GPU.
      - alert: GpuwbGpuFailed
        # Whoever found it. Looking back keeps it firing while a watcher restarts.
        expr: max by (node, gpu, uuid) (last_over_time(gpuwb_gpu_failed[5m]))
        labels: {severity: critical}
        annotations:
          summary: GPU {{ $labels.gpu }} of node {{ $labels.node }} has failed. See `gpuwb triage {{ $labels.node }}`.
      - alert: GpuwbGpuStaysUnhealthy
        expr: max by (node, gpu, uuid) (gpuwb_gpu_unhealthy) unless max by (node, gpu, uuid) (gpuwb_gpu_failed)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: GPU {{ $labels.gpu }} of node {{ $labels.node }} is unhealthy. See `gpuwb triage {{ $labels.node }}`.
      - alert: GpuwbPoolNotTested
        expr: time() - max by (pool) (gpuwb_pool_last_test_timestamp_seconds) > 8 * 86400
        for: 1d
        labels: {severity: warning}
        annotations:
          summary: No node of pool "{{ $labels.pool }}" has been tested for eight days. Check its schedule.
      - alert: GpuwbCannotNotify
        expr: max(gpuwb_receivers_failing) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A receiver of notifications is down or refuses them. Run `gpuwb doctor`.
      - alert: GpuwbOverEtcdBudget
        expr: max(gpuwb_etcd_bytes / gpuwb_etcd_budget_bytes) > 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: gpuwb's objects take more of etcd than their budget. The watcher's log says why.
      - alert: GpuwbWatcherBlind
        # A stopped watcher has no series at all, and one that has lost the API server has a stale one.
        expr: absent(gpuwb_last_poll_timestamp_seconds) or time() - max(gpuwb_last_poll_timestamp_seconds) > 300
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: No watcher is reading GPU health, so the other alerts are silent. Run `gpuwb doctor`.
      - alert: GpuwbGpuUnhealthy
        expr: max(gpuwb_gpus{state="unhealthy"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Unhealthy GPUs: {{ $value }}. `gpuwb health` lists them."
      - alert: GpuwbHealthUnknown
        expr: max(gpuwb_gpus{state="unknown"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "GPUs whose health cannot be read: {{ $value }}. Run `gpuwb doctor`."
      - alert: GpuwbTestsCannotRun
        expr: sum(increase(gpuwb_tests_total{verdict="error"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: Automatic tests end in error, which is no fault of a GPU. Run `gpuwb doctor`.
      - alert: GpuwbTestOverdue
        expr: max(gpuwb_nodes_waiting) > 0
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: An unhealthy GPU has waited six hours for its test. The watcher's log says for whom.
      - alert: GpuwbHoldingBack
        expr: max(gpuwb_nodes_held_back) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: So many nodes turned unhealthy at once that the watcher suspects the exporters.
      - alert: GpuwbConfigBroken
        expr: max(gpuwb_config_broken) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The test configuration is broken, and the last good one is in use.
