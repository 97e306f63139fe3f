groups:
  - name: stepline
    rules:
      - alert: SteplineRedisLost
        expr: >-
          max by (agent) (stepline_paused{why="redis_lost"}) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Redis has lost data of {{ $labels.agent }}, and is not rebuilt yet. `stepline agents` says why."
      - alert: SteplineNoProgress
        expr: >-
          min_over_time((max by (agent) (stepline_lag))[10m:1m]) > 0
          and sum by (agent) (increase(stepline_outcomes_total[10m])) == 0
          and sum by (agent) (increase(stepline_events_without_task_total[10m])) == 0
          and sum by (agent) (increase(stepline_waits_total[10m])) == 0
          unless max by (agent) (stepline_paused{why="operator"}) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.agent }} has lag, and no task has ended or parked. See `stepline agents`."
      - alert: SteplineStalled
        expr: >-
          max by (agent, why) (stepline_paused{why!~"service|operator|redis_lost"}) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.agent }} is held up ({{ $labels.why }}). `stepline agents` gives the fix."
      - alert: SteplineClockSkew
        expr: >-
          max by (instance) (abs(stepline_clock_skew_seconds)) > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The clock of {{ $labels.instance }} differs from Redis's."
      - alert: SteplineNoWorker
        expr: >-
          absent(stepline_paused)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No worker is being scraped."
      - alert: SteplineHeldUp
        expr: >-
          max by (agent) (stepline_paused{why="service"}) == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.agent }} waits for a service. `stepline agents` says which."
      - alert: SteplineLeftPaused
        expr: >-
          max by (agent) (stepline_paused{why="operator"}) == 1
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.agent }} is still paused by an operator."
      - alert: SteplineFallingBehind
        expr: >-
          max by (agent) (stepline_lag) > 1000 and max by (agent) (deriv(stepline_lag[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The lag of {{ $labels.agent }} keeps growing."
      - alert: SteplineTasksFailing
        expr: >-
          sum by (agent) (rate(stepline_outcomes_total{status="failed"}[10m])) / sum by (agent) (rate(stepline_outcomes_total[10m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the tasks of {{ $labels.agent }} fail. See `stepline dead-letters`."
      - alert: SteplineBadEvents
        expr: >-
          sum by (agent) (increase(stepline_events_without_task_total{why="dead_letters"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.agent }} cannot read some events. See `stepline dead-letters`."
      - alert: SteplineContractBroken
        expr: >-
          sum by (tool) (increase(stepline_contract_failures_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Replies of {{ $labels.tool }} break their contract. See `stepline contracts`."
      - alert: SteplineRecordsLost
        expr: >-
          sum by (agent, cause) (increase(stepline_integrity_failures_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Input of {{ $labels.agent }} was lost or cut. See `stepline tasks diagnose`."
      - alert: SteplineWorkersDying
        expr: >-
          sum by (agent) (rate(stepline_takeovers_total[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Workers of {{ $labels.agent }} keep dying."
      - alert: SteplineNobodyAnswers
        expr: >-
          min by (agent) (stepline_tasks{state="asking"}) > 0
        for: 1d
        labels: {severity: warning}
        annotations:
          summary: "The inbox of {{ $labels.agent }} has not been empty for a day."
