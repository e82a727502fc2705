# docs/operations.md says what to do for each alert. Every dispatcher reports the same cluster, hence `max`.
groups:
  - name: turno
    rules:
      - record: turno:wanted_slots
        expr: max(turno_backlog_tasks) + max(turno_busy_slots)

      - alert: TurnoUnreachable
        expr: absent(turno_workers)
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "No dispatcher answers, or none reaches the store." }

      - alert: TurnoNoWorkers
        expr: max(turno_backlog_tasks) > 0 and max(turno_slots) == 0
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "Tasks are ready, and no worker is." }

      - alert: TurnoStalled
        expr: max(turno_backlog_tasks) > 0 and max(turno_slots) > 0 and max(turno_busy_slots) == 0
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "Tasks are ready, and the workers are idle." }

      - alert: TurnoOutage
        expr: max by (reason, tool) (turno_stops{reason!="paused"}) > 0
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "Tasks wait for the {{ $labels.reason }} {{ $labels.tool }}." }

      - alert: TurnoDoubt
        expr: max(turno_open_requests{kind="doubt"}) > 0
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "The outcome of {{ $value }} writes is unknown." }

      - alert: TurnoApprovalForgotten
        expr: max(turno_oldest_open_request_age_seconds{kind="approval"}) > 4 * 3600
        labels: { severity: warning }
        annotations: { summary: "An approval has waited for {{ $value | humanizeDuration }}." }

      - alert: TurnoTasksFailing
        expr: >-
          sum(rate(turno_task_duration_seconds_count{state="failed"}[15m]))
          / sum(rate(turno_task_duration_seconds_count[15m])) > 0.1
        for: 15m
        labels: { severity: warning }
        annotations: { summary: "{{ $value | humanizePercentage }} of tasks fail." }

      - alert: TurnoFeedBehind
        expr: max by (reader) (turno_feed_lag_seconds) > 300
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "The reader {{ $labels.reader }} is {{ $value | humanizeDuration }} behind." }
