# For `promtool test rules`.
rule_files: [../../../cluster/monitoring/prometheus-rules.yaml]

tests:
  - name: a quiet cluster raises nothing
    interval: 1m
    input_series:
      - {series: 'raftsched_dead_letters_total{queue="q"}', values: 5x30}
      - {series: 'raftsched_last_dead_letter_timestamp_seconds{queue="q"}', values: 0x30}
      - {series: 'raftsched_skipped_ticks_total{queue="q"}', values: 5x30}
      - {series: raftsched_ready, values: 1x30}
      - {series: 'raftsched_late_starts_total{queue="q"}', values: 0+1x30}
      - {series: 'raftsched_lateness_seconds_count{queue="q"}', values: 0+1000x30}
      - {series: 'raftsched_attempts_total{queue="q",outcome="failed"}', values: 0+10x30}
      - {series: 'raftsched_attempts_total{queue="q",outcome="succeeded"}', values: 0+990x30}
      - {series: 'raftsched_leader{group="1",instance="a"}', values: 1x30}
      - {series: 'raftsched_leader{group="1",instance="b"}', values: 0x30}
      - {series: raftsched_unreachable_nodes, values: 0x30}
      - {series: raftsched_disk_free_bytes, values: 50x30}
      - {series: raftsched_disk_size_bytes, values: 100x30}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 30m, exp_samples: []}

  - name: each fault raises its alert
    interval: 1m
    input_series:
      - {series: 'raftsched_dead_letters_total{queue="q"}', values: 0+1x30}
      - {series: 'raftsched_late_starts_total{queue="q"}', values: 0+20x30}
      - {series: 'raftsched_lateness_seconds_count{queue="q"}', values: 0+1000x30}
      - {series: 'raftsched_oldest_age_seconds{queue="q"}', values: 0+60x30}
      - {series: 'raftsched_attempts_total{queue="q",outcome="failed"}', values: 0+200x30}
      - {series: 'raftsched_attempts_total{queue="q",outcome="succeeded"}', values: 0+800x30}
      - {series: 'raftsched_skipped_ticks_total{queue="q"}', values: 0+1x30}
      - {series: 'raftsched_leader{group="1",instance="a"}', values: 0x30}
      - {series: 'raftsched_held_keys{queue="q"}', values: 1x30}
      - {series: raftsched_elections_won_total, values: 0+3x30}
      - {series: raftsched_replication_lag_entries, values: 5000x30}
      - {series: raftsched_unreachable_nodes, values: 1x30}
      - {series: raftsched_clock_alarm, values: 1x30}
      - {series: raftsched_node_slow, values: 1x30}
      - {series: raftsched_damaged_replicas, values: 1x30}
      - {series: raftsched_disk_free_bytes, values: 5x30}
      - {series: raftsched_disk_size_bytes, values: 100x30}
      - {series: 'raftsched_fsync_seconds_bucket{le="0.1"}', values: 0x30}
      - {series: 'raftsched_fsync_seconds_bucket{le="1.0"}', values: 0+60x30}
      - {series: 'raftsched_fsync_seconds_bucket{le="+Inf"}', values: 0+60x30}
      - {series: 'raftsched_event_loop_lag_seconds_bucket{le="0.1"}', values: 0x30}
      - {series: 'raftsched_event_loop_lag_seconds_bucket{le="1.0"}', values: 0+60x30}
      - {series: 'raftsched_event_loop_lag_seconds_bucket{le="+Inf"}', values: 0+60x30}
    promql_expr_test:
      - expr: count(count by (alertname) (ALERTS{alertstate="firing"}))
        eval_time: 30m
        exp_samples: [{value: 17}]

  - name: a first dead letter or skipped tick is noticed, although its counter never was zero
    interval: 1m
    input_series:
      - {series: raftsched_ready, values: 1x40}
      - {series: 'raftsched_dead_letters_total{queue="q"}', values: _x20 1x20}
      - {series: 'raftsched_last_dead_letter_timestamp_seconds{queue="q"}', values: _x20 1190x20}
      - {series: 'raftsched_skipped_ticks_total{queue="q"}', values: _x20 1x20}
    promql_expr_test:
      - expr: count by (alertname, queue) (ALERTS{alertstate="firing"})
        eval_time: 21m
        exp_samples:
          - {labels: '{alertname="RaftschedDeadLetters",queue="q"}', value: 1}
          - {labels: '{alertname="RaftschedSkippedTicks",queue="q"}', value: 1}
      - {expr: ALERTS, eval_time: 40m, exp_samples: []}

  - name: the loss of all nodes is noticed
    interval: 1m
    input_series:
      - {series: 'raftsched_ready{instance="a"}', values: 1x5 stale}
      - {series: 'raftsched_ready{instance="b"}', values: 1x10 stale}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 10m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 12m
        exp_samples: [{labels: '{alertname="RaftschedDown"}', value: 1}]

  - name: a paused queue is not stuck, until five minutes after it is resumed
    interval: 1m
    input_series:
      - {series: raftsched_ready, values: 1x40}
      - {series: 'raftsched_oldest_age_seconds{queue="q"}', values: 0+60x40}
      - {series: 'raftsched_queue_paused{queue="q"}', values: 1x30 0x9}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 34m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 37m
        exp_samples: [{labels: '{alertname="RaftschedStuck"}', value: 1}]
