# Alerts on the metrics that `metrics_endpoint` sends. docs/guides/watch.md explains each.

groups:
  - name: otel-torch
    rules:
      - alert: TrainingStalled
        expr: count by (job, torch_run_id) (last_over_time(torch_stalled[2m]) == 1)
        labels:
          severity: critical
        annotations:
          summary: "Run {{ $labels.torch_run_id }}: {{ $value }} of its ranks made no progress for stall_timeout."
          description: "`otel-torch report` names the rank that is stuck, and where."

      # A rank that is killed or frozen sends nothing more, so its last word was that it is running.
      - alert: TrainingSilent
        expr: |
          count by (job, torch_run_id) (
            last_over_time(torch_running[1h]) == 1
            unless on (job, torch_run_id, torch_rank) last_over_time(torch_running[2m])
          )
        labels:
          severity: critical
        annotations:
          summary: "Run {{ $labels.torch_run_id }}: {{ $value }} of its ranks stopped sending without having ended."

      # Backward also holds the wait for other ranks, so it is left out here and judged by the next rule.
      - record: torch_rank:work:rate5m
        expr: |
          sum by (job, torch_run_id, torch_rank) (
            rate(torch_phase_duration_seconds_sum{torch_pass="step", torch_phase!="backward"}[5m])
          )
      - record: torch_rank:collectives:rate5m
        expr: sum by (job, torch_run_id, torch_rank) (rate(torch_collective_time_seconds_total[5m]))

      # A slow rank works for longer than its peers, or is the one that does not wait in collectives.
      - alert: TrainingRankSlow
        expr: |
          torch_rank:work:rate5m - on (job, torch_run_id) group_left
            quantile by (job, torch_run_id) (0.25, torch_rank:work:rate5m) > 0.1
          or
          quantile by (job, torch_run_id) (0.75, torch_rank:collectives:rate5m) - on (job, torch_run_id) group_right
            torch_rank:collectives:rate5m > 0.25
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Run {{ $labels.torch_run_id }}: the other ranks wait for rank {{ $labels.torch_rank }}."

      - record: torch_run:steps:rate10m
        expr: |
          avg by (job, torch_run_id) (rate(torch_step_duration_seconds_count[10m]))
          and max by (job, torch_run_id) (last_over_time(torch_running[2m])) == 1

      - alert: TrainingThroughputFalling
        expr: torch_run:steps:rate10m < 0.8 * quantile_over_time(0.5, torch_run:steps:rate10m[6h] offset 15m)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Run {{ $labels.torch_run_id }} makes under 80% of its usual steps a second."

      # The least in ten minutes, since what is given back again is no leak.
      - record: torch_rank:memory:min10m
        expr: min_over_time(torch_memory_used_bytes[10m])
      - record: torch_rank:memory:rise15m
        expr: torch_rank:memory:min10m - torch_rank:memory:min10m offset 15m

      # By 1% in each quarter of an hour, or fast enough to run out within a day. One jump ends before `for` does.
      - alert: TrainingMemoryGrowing
        expr: |
          torch_rank:memory:rise15m > 0.01 * torch_rank:memory:min10m
          or
          torch_rank:memory:rise15m > torch_memory_free_bytes / 96
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "Run {{ $labels.torch_run_id }}: the {{ $labels.torch_memory_kind }} memory of rank {{ $labels.torch_rank }} grows steadily."
          description: "It gained {{ $value | humanize }}B in a quarter of an hour."
