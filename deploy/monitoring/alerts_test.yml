# promtool test rules deploy/monitoring/alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: A job that stops or never starts is stalled, and one that goes back to a checkpoint is not
    interval: 1m
    input_series:
      - {series: 'trouper_job_info{job_id="stops"}', values: 1x40}
      - {series: 'trouper_env_steps{job_id="stops"}', values: 0+100x10 1000x30}
      - {series: 'trouper_job_info{job_id="never"}', values: 1x40}
      - {series: 'trouper_job_info{job_id="sound"}', values: 1x40}
      - {series: 'trouper_env_steps{job_id="sound"}', values: 0+100x20 500+100x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: TrouperJobStalled}
      - eval_time: 30m
        alertname: TrouperJobStalled
        exp_alerts:
          - exp_labels: {job_id: stops, severity: critical}
            exp_annotations: {summary: "Job stops is running, and has taken no step for 10 minutes or more."}
          - exp_labels: {job_id: never, severity: critical}
            exp_annotations: {summary: "Job never is running, and has taken no step for 10 minutes or more."}

  - name: Restarts count across replicas, and old ones don't
    interval: 1m
    input_series:
      - {series: 'trouper_restarts_total{job_id="loops", instance="a"}', values: 0 1 2 stale}
      - {series: 'trouper_restarts_total{job_id="loops", instance="b"}', values: _ _ _ 3 4 5x30}
      - {series: 'trouper_restarts_total{job_id="old"}', values: 40x3 41x30}
    alert_rule_test:
      - {eval_time: 4m, alertname: TrouperRestartLoop}
      - eval_time: 6m
        alertname: TrouperRestartLoop
        exp_alerts:
          - exp_labels: {job_id: loops, severity: warning}
            exp_annotations: {summary: Job loops has restarted 5 times in 15 minutes.}
      - {eval_time: 25m, alertname: TrouperRestartLoop}

  - name: A checkpoint is old after an hour, until the next
    interval: 1m
    input_series:
      - {series: 'trouper_checkpoint_age_seconds{job_id="a"}', values: 0+60x65 0+60x10}
    alert_rule_test:
      - {eval_time: 60m, alertname: TrouperCheckpointOld}
      - eval_time: 62m
        alertname: TrouperCheckpointOld
        exp_alerts:
          - exp_labels: {job_id: a, severity: warning}
            exp_annotations: {summary: Job a has stored no checkpoint for over an hour.}
      - {eval_time: 67m, alertname: TrouperCheckpointOld}

  - name: Only a learner that keeps waiting is starved
    interval: 1m
    input_series:
      - {series: 'trouper_wait_ratio{job_id="starved", role="learner"}', values: 0.9x30}
      - {series: 'trouper_wait_ratio{job_id="fed", role="learner"}', values: 0.9x8 0.1x22}
      - {series: 'trouper_wait_ratio{job_id="fed", role="actors"}', values: 0.95x30}
    alert_rule_test:
      - {eval_time: 10m, alertname: TrouperLearnerStarved}
      - eval_time: 20m
        alertname: TrouperLearnerStarved
        exp_alerts:
          - exp_labels: {job_id: starved, severity: info}
            exp_annotations: {summary: The learner of job starved waits for over 80% of the time.}

  - name: The service is down when its last sound replica goes
    interval: 1m
    input_series:
      - {series: 'trouper_store_up{instance="a"}', values: 1 0x20}
      - {series: 'trouper_store_up{instance="b"}', values: 1x10 stale}
    alert_rule_test:
      - {eval_time: 9m, alertname: TrouperServiceDown}
      - eval_time: 15m
        alertname: TrouperServiceDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No replica of the job API is up and can reach its store.}

  - name: No workers matters only while jobs wait
    interval: 1m
    input_series:
      - {series: trouper_pool_cpus, values: 0x30}
      - {series: trouper_queue_depth, values: 0x10 2x20}
    alert_rule_test:
      - {eval_time: 10m, alertname: TrouperNoWorkers}
      - eval_time: 20m
        alertname: TrouperNoWorkers
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "Jobs are queued, and the cluster has no CPUs."}

  - name: A user with nothing running is starved, and one whose sweep is getting on is not
    interval: 1m
    input_series:
      - {series: 'trouper_user_queued_jobs{user="waits"}', values: 1x130}
      - {series: 'trouper_user_cpus{user="waits"}', values: 0x130}
      - {series: 'trouper_user_queued_jobs{user="sweeps"}', values: 500x130}
      - {series: 'trouper_user_cpus{user="sweeps"}', values: 8x130}
      - {series: 'trouper_user_queued_jobs{user="idle"}', values: 0x130}
      - {series: 'trouper_user_cpus{user="idle"}', values: 0x130}
    alert_rule_test:
      - {eval_time: 110m, alertname: TrouperUserStarved}
      - eval_time: 125m
        alertname: TrouperUserStarved
        exp_alerts:
          - exp_labels: {user: waits, severity: warning}
            exp_annotations: {summary: "For 2 hours, waits has had jobs queued and none running."}

  - name: Suspensions are frequent if they outnumber a user's CPUs, and shrinks never are
    interval: 1m
    input_series:
      - {series: 'trouper_preemptions_total{user="loops", kind="suspend"}', values: 0+1x40}
      - {series: 'trouper_user_cpus{user="loops"}', values: 4x40}
      - {series: 'trouper_preemptions_total{user="large", kind="suspend"}', values: 0x20 50x20}
      - {series: 'trouper_preemptions_total{user="large", kind="shrink"}', values: 0+50x40}
      - {series: 'trouper_user_cpus{user="large"}', values: 200x20 100x20}
    alert_rule_test:
      - eval_time: 35m
        alertname: TrouperFrequentSuspensions
        exp_alerts:
          - exp_labels: {user: loops, severity: info}
            exp_annotations:
              summary: The jobs of loops keep being suspended, and spend their time on saving and starting.
