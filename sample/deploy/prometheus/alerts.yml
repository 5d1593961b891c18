groups:
  - name: idempotency
    rules:
      - alert: IdempotencyStoreFailing
        expr: sum by (job) (rate(idempotency_store_errors_total[2m])) > 0
        for: 2m
        labels: { severity: page }
        annotations:
          summary: Store calls are failing, so calls with a key are being refused.
      - alert: IdempotencyTakeover
        expr: sum by (job, process) (increase(idempotency_takeovers_total[10m])) > 0
        labels: { severity: ticket }
        annotations:
          summary: An attempt of {{ $labels.process }} died holding its key. Its effect may have run twice.
      - alert: IdempotencyLeaseLost
        expr: sum by (job, process) (increase(idempotency_lost_leases_total[10m])) > 0
        labels: { severity: ticket }
        annotations:
          summary: An attempt of {{ $labels.process }} lost its lease while it ran.
      - alert: IdempotencyKeysReused
        expr: |
          sum by (job, route) (rate(idempotency_mismatches_total[10m]))
            > 0.01 * sum by (job, route) (rate(idempotency_misses_total[10m]))
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: A client reuses its keys for different requests on {{ $labels.route }}.
      - alert: IdempotencyStoreSlow
        expr: |
          histogram_quantile(0.99,
            sum by (job, le) (rate(idempotency_store_duration_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: One store call in a hundred takes over 100 ms.
