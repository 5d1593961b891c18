# Each `runbook` is a page of the manual. Replace it with the address of your own copy.
groups:
  - name: idempotency
    rules:
      - alert: IdempotencyStoreFailing
        expr: sum by (job) (rate(idempotency_store_errors_total[1m])) > 0
        for: 3m
        labels: { severity: page }
        annotations:
          summary: Store calls are failing, so calls with a key are being refused.
          runbook: docs/operations/runbook.md#the-store-is-down
      - alert: IdempotencyTakeover
        # The second half is for a series that is new, and so shows no increase.
        expr: |
          sum by (job, process) (
            increase(idempotency_takeovers_total[10m]) > 0
              or (idempotency_takeovers_total > 0 unless last_over_time(idempotency_takeovers_total[1h] offset 10m))
          )
        labels: { severity: ticket }
        annotations:
          summary: An attempt of {{ $labels.process }} died holding its key. Its effect may have run twice.
          runbook: docs/operations/runbook.md#takeovers
      - alert: IdempotencyOutcomeUnknown
        expr: |
          sum by (job, process) (
            increase(idempotency_rejections_total{code="IDEMPOTENCY_OUTCOME_UNKNOWN"}[10m]) > 0
              or (idempotency_rejections_total{code="IDEMPOTENCY_OUTCOME_UNKNOWN"} > 0
                unless last_over_time(idempotency_rejections_total[1h] offset 10m))
          )
        labels: { severity: page }
        annotations:
          summary: A key of {{ $labels.process }} was abandoned, and its retries are refused until someone settles it.
          runbook: docs/operations/runbook.md#a-process-died
      - alert: IdempotencyRecordUnreadable
        expr: |
          sum by (job, process) (
            increase(idempotency_rejections_total{code="IDEMPOTENCY_RECORD_UNREADABLE"}[10m]) > 0
              or (idempotency_rejections_total{code="IDEMPOTENCY_RECORD_UNREADABLE"} > 0
                unless last_over_time(idempotency_rejections_total[1h] offset 10m))
          )
        labels: { severity: page }
        annotations:
          summary: Records of {{ $labels.process }} cannot be read. Check the encryption keys and the codec.
          runbook: docs/operations/troubleshooting.md#refusals
      - alert: IdempotencyNoReturn
        expr: |
          sum by (job, process) (
            increase(idempotency_no_return_total[10m]) > 0
              or (idempotency_no_return_total > 0
                unless last_over_time(idempotency_no_return_total[1h] offset 10m))
          )
        labels: { severity: page }
        annotations:
          summary: Work of {{ $labels.process }} is half done, and stays so until someone settles it.
          runbook: docs/operations/runbook.md#follow-ups
      - alert: IdempotencyFollowUpOverdue
        expr: |
          sum by (job, name) (
            increase(idempotency_follow_ups_total{state="overdue"}[10m]) > 0
              or (idempotency_follow_ups_total{state="overdue"} > 0
                unless last_over_time(idempotency_follow_ups_total[1h] offset 10m))
          )
        labels: { severity: page }
        annotations:
          summary: The follow-up {{ $labels.name }} is over five minutes late.
          runbook: docs/operations/runbook.md#follow-ups
      - alert: IdempotencyFollowUpFailed
        expr: |
          sum by (job, name) (
            increase(idempotency_follow_ups_total{state="failed"}[10m]) > 0
              or (idempotency_follow_ups_total{state="failed"} > 0
                unless last_over_time(idempotency_follow_ups_total[1h] offset 10m))
          )
        labels: { severity: ticket }
        annotations:
          summary: The follow-up {{ $labels.name }} threw, and will come again.
          runbook: docs/operations/runbook.md#follow-ups
      - alert: IdempotencyBadKeys
        expr: |
          sum by (job, process, route) (
            rate(idempotency_rejections_total{code=~"IDEMPOTENCY_KEY_(REQUIRED|INVALID)"}[5m]))
            > 0.01 * sum by (job, process, route) (rate(idempotency_misses_total[5m]))
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: A client of {{ $labels.process }} keeps sending no key, or an invalid one.
          runbook: docs/operations/troubleshooting.md#refusals
      - alert: IdempotencyLeaseLost
        expr: sum by (job, process) (increase(idempotency_lost_leases_total[10m])) > 0
        labels: { severity: ticket }
        annotations:
          summary: An attempt of {{ $labels.process }} lost its lease while it ran.
          runbook: docs/operations/runbook.md#takeovers
      - alert: IdempotencyKeysReused
        expr: |
          sum by (job, route) (rate(idempotency_mismatches_total[5m]))
            > 0.01 * sum by (job, route) (rate(idempotency_misses_total[5m]))
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: A client reuses its keys for different requests on {{ $labels.route }}.
          runbook: docs/operations/troubleshooting.md#refusals
      - alert: IdempotencyStoreSlow
        expr: |
          histogram_quantile(0.99,
            sum by (job, le) (rate(idempotency_store_duration_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: One store call in a hundred takes over 100 ms.
          runbook: docs/operations/runbook.md#the-store-is-down
