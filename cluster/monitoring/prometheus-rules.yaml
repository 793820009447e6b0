# Alert rules for one cluster's nodes. Add this file to `rule_files` in prometheus.yml.
#
# A queue's figures are spread over the nodes that lead its partitions, so the rules sum them.

groups:
  - name: raftsched-queues
    rules:
      # A counter does not show its first rise after a restart or a change of leader. The timestamp
      # does, and the counter adds the dead letters that were replayed between two scrapes.
      - alert: RaftschedDeadLetters
        expr: >
          time() - max by (tenant, queue) (max_over_time(raftsched_last_dead_letter_timestamp_seconds[10m])) < 600
          or sum by (tenant, queue) (increase(raftsched_dead_letters_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Queue {{ $labels.queue }} has new dead letters. See `raftctl dlq list`.
      - alert: RaftschedHeldKeys
        expr: sum by (tenant, queue) (raftsched_held_keys) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Dead letters hold keys of queue {{ $labels.queue }}. Replay, purge or replace them.
      - alert: RaftschedLate
        expr: >
          sum by (tenant, queue) (rate(raftsched_late_starts_total[5m]))
          > 0.01 * sum by (tenant, queue) (rate(raftsched_lateness_seconds_count[5m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of queue {{ $labels.queue }} starts later than its budget.
      - alert: RaftschedStuck
        # A queue that was just resumed has five minutes to catch up.
        expr: >
          max by (tenant, queue) (raftsched_oldest_age_seconds) > 600
          unless max by (tenant, queue) (max_over_time(raftsched_queue_paused[5m])) == 1
        labels: {severity: warning}
        annotations:
          summary: A due task has waited ten minutes in queue {{ $labels.queue }}.
      - alert: RaftschedFailing
        expr: >
          sum by (tenant, queue) (rate(raftsched_attempts_total{outcome="failed"}[5m]))
          > 0.1 * sum by (tenant, queue) (rate(raftsched_attempts_total[5m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 10% of the attempts in queue {{ $labels.queue }} fail.
      - alert: RaftschedSkippedTicks
        # `increase` misses a counter that begins above zero, so the second line looks for those.
        expr: >
          sum by (tenant, queue) (increase(raftsched_skipped_ticks_total[15m])) > 0
          or sum by (tenant, queue) (raftsched_skipped_ticks_total unless raftsched_skipped_ticks_total offset 15m) > 0
        labels: {severity: info}
        annotations:
          summary: Schedules of queue {{ $labels.queue }} have skipped ticks.

  - name: raftsched-nodes
    rules:
      # With no node to scrape, none of the other rules has anything to fire on.
      - alert: RaftschedDown
        expr: absent(raftsched_ready == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No node is ready, or none can be scraped.
      - alert: RaftschedNoLeader
        expr: max by (group) (raftsched_leader) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Group {{ $labels.group }} has no leader, so it takes no writes.
      - alert: RaftschedNodeLost
        expr: max(raftsched_unreachable_nodes) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A member cannot be reached. See `raftctl cluster status`.
      - alert: RaftschedManyElections
        expr: sum(increase(raftsched_elections_won_total[15m])) > 30
        labels: {severity: warning}
        annotations:
          summary: Leaders keep changing.
      - alert: RaftschedFollowerBehind
        expr: raftsched_replication_lag_entries > 1000
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Node {{ $labels.follower }} is far behind in group {{ $labels.group }}.
      - alert: RaftschedClock
        expr: raftsched_clock_alarm == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The clock of {{ $labels.instance }} is off, or has jumped.
      - alert: RaftschedLowDisk
        expr: raftsched_disk_free_bytes < 0.1 * raftsched_disk_size_bytes or raftsched_disk_nearly_full == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The disk of {{ $labels.instance }} is nearly full.
      - alert: RaftschedDamagedReplica
        expr: raftsched_damaged_replicas > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Files of {{ $labels.instance }} are damaged. See `raftctl cluster status`.
      - alert: RaftschedSlowNode
        expr: raftsched_node_slow == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Node {{ $labels.instance }} is much slower than the others, and leads nothing.
      - alert: RaftschedSlowDisk
        expr: histogram_quantile(0.99, rate(raftsched_fsync_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Syncs are slow on {{ $labels.instance }}.
      - alert: RaftschedNodeBusy
        expr: histogram_quantile(0.99, rate(raftsched_event_loop_lag_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Node {{ $labels.instance }} is short of CPU.
