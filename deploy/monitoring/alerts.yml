# docs/operations.md says what to do about each. A job may move between replicas, so every rule drops `instance`.
groups:
  - name: jobs
    rules:
      - alert: TrouperJobStalled
        expr: max by (job_id) (trouper_job_info) unless max by (job_id) (changes(trouper_env_steps[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Job {{ $labels.job_id }} is running, and has taken no step for 10 minutes or more.

      - alert: TrouperRestartLoop
        expr: |
          max by (job_id) (trouper_restarts_total) - min by (job_id) (min_over_time(trouper_restarts_total[15m])) >= 5
        labels: {severity: warning}
        annotations:
          summary: Job {{ $labels.job_id }} has restarted {{ $value }} times in 15 minutes.

      - alert: TrouperCheckpointOld
        expr: min by (job_id) (trouper_checkpoint_age_seconds) > 3600
        labels: {severity: warning}
        annotations:
          summary: Job {{ $labels.job_id }} has stored no checkpoint for over an hour.

      - alert: TrouperLearnerStarved
        expr: min by (job_id) (avg_over_time(trouper_wait_ratio{role="learner"}[5m])) > 0.8
        for: 15m
        labels: {severity: info}
        annotations:
          summary: The learner of job {{ $labels.job_id }} waits for over 80% of the time.

  - name: service
    rules:
      - alert: TrouperServiceDown
        expr: absent(trouper_store_up == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica of the job API is up and can reach its store.

      - alert: TrouperNoWorkers
        expr: max(trouper_pool_cpus) == 0 and max(trouper_queue_depth) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Jobs are queued, and the cluster has no CPUs.

  - name: sharing
    rules:
      - alert: TrouperUserStarved
        expr: max by (user) (trouper_user_queued_jobs) > 0 and max by (user) (trouper_user_cpus) == 0
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: For 2 hours, {{ $labels.user }} has had jobs queued and none running.

      - alert: TrouperFrequentSuspensions
        expr: |
          max by (user) (increase(trouper_preemptions_total{kind="suspend"}[30m]))
            > 10 + max by (user) (max_over_time(trouper_user_cpus[30m]))
        labels: {severity: info}
        annotations:
          summary: The jobs of {{ $labels.user }} keep being suspended, and spend their time on saving and starting.
