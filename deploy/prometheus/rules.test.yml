# promtool test rules deploy/prometheus/rules.test.yml
rule_files: [rules.yml]

tests:
  - name: a failover fires no alert; only standbys, or no replicas at all, do
    interval: 1m
    input_series:
      - {series: 'mfi_leader{job="failover", instance="a"}', values: 1 1 stale}
      - {series: 'mfi_leader{job="failover", instance="b"}', values: 0 0 0 1x10}
      - {series: 'mfi_leader{job="standbys", instance="a"}', values: 1 1 0x10}
      - {series: 'mfi_leader{job="gone", instance="a"}', values: 1 1 stale}
    alert_rule_test:
      - {alertname: MfiNoLeader, eval_time: 3m}
      - alertname: MfiNoLeader
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: standbys}
            exp_annotations: &no-leader {summary: No replica is active.}
          - exp_labels: {severity: critical, job: gone}
            exp_annotations: *no-leader

  - name: a worker that never started
    interval: 1m
    alert_rule_test:
      - alertname: MfiNoLeader
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: *no-leader

  - name: a broker restart fires no alert; an outage does
    interval: 1m
    input_series:
      - {series: 'mfi_broker_up{job="restart"}', values: 1 1 1 0 0 1}
      - {series: 'mfi_broker_up{job="outage"}', values: 1 0x5}
    alert_rule_test:
      - alertname: MfiBrokerDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job: outage}
            exp_annotations: {summary: No replica can reach Kafka.}

  - name: lag fires only if it is large and growing
    interval: 1m
    input_series:
      - {series: 'mfi_lag_records{job="growing", partition="0"}', values: 0+1000x30}
      - {series: 'mfi_lag_records{job="growing", partition="1"}', values: 0+1000x30}
      - {series: 'mfi_lag_records{job="draining", partition="0"}', values: 900000-1000x30}
      - {series: 'mfi_lag_records{job="small", partition="0"}', values: 0+10x30}
    alert_rule_test:
      - alertname: MfiLagGrowing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, job: growing}
            exp_annotations: {summary: "The worker is 50k records behind, and the lag is growing."}

  - name: results are stale only while there is input, regardless of re-mines
    interval: 1m
    input_series:
      - {series: 'mfi_baskets_total{job="stale"}', values: 0+100x30}
      - {series: 'mfi_results_total{job="stale", kind="window"}', values: 7x30}
      - {series: 'mfi_results_total{job="stale", kind="remine"}', values: 0+1x30}
      - {series: 'mfi_lag_records{job="stalled"}', values: 500x30}
      - {series: 'mfi_results_total{job="stalled", kind="window"}', values: 7x30}
      - {series: 'mfi_baskets_total{job="quiet"}', values: 100x30}
      - {series: 'mfi_lag_records{job="quiet"}', values: 0x30}
      - {series: 'mfi_results_total{job="quiet", kind="window"}', values: 7x30}
      - {series: 'mfi_baskets_total{job="healthy"}', values: 0+100x30}
      - {series: 'mfi_results_total{job="healthy", kind="window"}', values: 0+1x30}
    alert_rule_test:
      - alertname: MfiResultsStale
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, job: stale}
            exp_annotations: &stale
              summary: Input arrives, but no result has been published for 15 minutes.
          - exp_labels: {severity: critical, job: stalled}
            exp_annotations: *stale

  - name: a single event fires, and then clears
    interval: 1m
    input_series:
      - {series: 'mfi_dead_letters_total{job="j", reason="late"}', values: 0 0 1x70}
      - {series: 'mfi_dead_letters_total{job="j", reason="no_items"}', values: 0x70}
      - {series: 'mfi_results_total{job="j", kind="window", status="exact"}', values: 0+1x70}
      - series: 'mfi_results_total{job="j", kind="remine", status="threshold_raised"}'
        values: 0 0 1x70
      - {series: 'mfi_disagreements_total{job="j"}', values: 0 0 1x70}
    alert_rule_test:
      - alertname: MfiDeadLetters
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, job: j, reason: late}
            exp_annotations: {summary: "Records are going to the dead-letter topic: late."}
      - alertname: MfiThresholdRaised
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, job: j, kind: remine}
            exp_annotations:
              summary: A remine result was mined at a higher threshold than requested.
      - alertname: MfiMinersDisagree
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: j}
            exp_annotations: {summary: H-mine and FpMFI-DS gave different itemsets for one window.}
      - {alertname: MfiDeadLetters, eval_time: 20m}
      - {alertname: MfiThresholdRaised, eval_time: 20m}
      - {alertname: MfiMinersDisagree, eval_time: 65m}

  - name: sustained high memory use fires; a spike does not
    interval: 1m
    input_series:
      - {series: 'mfi_memory_bytes{instance="high"}', values: 800x10}
      - {series: 'mfi_memory_limit_bytes{instance="high"}', values: 1000x10}
      - {series: 'mfi_memory_bytes{instance="spike"}', values: 100x8 800 800}
      - {series: 'mfi_memory_limit_bytes{instance="spike"}', values: 1000x10}
    alert_rule_test:
      - alertname: MfiMemoryNearLimit
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: high}
            exp_annotations: {summary: A replica uses 80% of its memory limit.}
