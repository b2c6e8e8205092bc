# The replicas of one consumer group share a job (and a namespace, in Kubernetes).
# docs/monitoring.md says what to do about each alert.
groups:
  - name: mfi-stream
    rules:
      # The 1h range preserves the job's labels when none of its replicas is scraped.
      - alert: MfiNoLeader
        expr: |
          group by (namespace, job) (last_over_time(mfi_leader[1h]))
            unless on (namespace, job) mfi_leader == 1
          or absent_over_time(mfi_leader[1h])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica is active.

      - alert: MfiBrokerDown
        expr: max by (namespace, job) (mfi_broker_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica can reach Kafka.

      - alert: MfiLagGrowing
        expr: |
          sum by (namespace, job) (mfi_lag_records) > 10000
          and
          sum by (namespace, job) (mfi_lag_records)
            > sum by (namespace, job) (mfi_lag_records offset 10m)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The worker is {{ $value | humanize }} records behind, and the lag is growing.

      - alert: MfiResultsStale
        expr: |
          sum by (namespace, job) (increase(mfi_results_total{kind="window"}[5m])) == 0
          and (
            sum by (namespace, job) (increase(mfi_baskets_total[5m])) > 0
            or sum by (namespace, job) (mfi_lag_records) > 0
          )
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Input arrives, but no result has been published for 15 minutes.

      - alert: MfiDeadLetters
        expr: sum by (namespace, job, reason) (increase(mfi_dead_letters_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Records are going to the dead-letter topic: {{ $labels.reason }}."

      - alert: MfiThresholdRaised
        expr: |
          sum by (namespace, job, kind) (
            increase(mfi_results_total{status="threshold_raised"}[15m])
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: A {{ $labels.kind }} result was mined at a higher threshold than requested.

      - alert: MfiMinersDisagree
        expr: sum by (namespace, job) (increase(mfi_disagreements_total[1h])) > 0
        labels: {severity: critical}
        annotations:
          summary: H-mine and FpMFI-DS gave different itemsets for one window.

      - alert: MfiMemoryNearLimit
        expr: mfi_memory_bytes / mfi_memory_limit_bytes > 0.75
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A replica uses {{ $value | humanizePercentage }} of its memory limit.
