# For `promtool test rules`.
rule_files: [../../sample/deploy/prometheus/alerts.yml]
tests:
  - name: the first takeover fires, on an old series or a new one, and the alert then ends
    interval: 1m
    input_series:
      - { series: 'idempotency_takeovers_total{job="app", process="old"}', values: 0x20 1x30 }
      - { series: 'idempotency_takeovers_total{job="app", process="new"}', values: _x21 1x30 }
      - { series: 'idempotency_takeovers_total{job="app", process="calm"}', values: 0x51 }
    promql_expr_test:
      - { eval_time: 20m, expr: ALERTS, exp_samples: [] }
      - { eval_time: 35m, expr: ALERTS, exp_samples: [] }
    alert_rule_test:
      - eval_time: 22m
        alertname: IdempotencyTakeover
        exp_alerts:
          - exp_labels: { job: app, process: old, severity: ticket }
            exp_annotations:
              summary: An attempt of old died holding its key. Its effect may have run twice.
              runbook: docs/operations/runbook.md#takeovers
          - exp_labels: { job: app, process: new, severity: ticket }
            exp_annotations:
              summary: An attempt of new died holding its key. Its effect may have run twice.
              runbook: docs/operations/runbook.md#takeovers

  - name: an old count fires nothing after a gap in the scrapes
    interval: 1m
    input_series:
      - { series: 'idempotency_takeovers_total{job="app", process="pay"}', values: 3x20 _x20 3x5 }
    promql_expr_test:
      - { eval_time: 43m, expr: ALERTS, exp_samples: [] }

  - name: one unknown outcome or unreadable record pages, and a key in use does not
    interval: 1m
    input_series:
      - series: idempotency_rejections_total{job="app", process="pay", code="IDEMPOTENCY_OUTCOME_UNKNOWN"}
        values: 0x20 1x5
      - series: idempotency_rejections_total{job="app", process="job", code="IDEMPOTENCY_OUTCOME_UNKNOWN"}
        values: _x21 1x5
      - series: idempotency_rejections_total{job="app", process="pay", code="IDEMPOTENCY_RECORD_UNREADABLE"}
        values: 0x20 1x5
      - series: idempotency_rejections_total{job="app", process="busy", code="IDEMPOTENCY_KEY_IN_USE"}
        values: 0+50x26
    promql_expr_test:
      - { eval_time: 20m, expr: ALERTS, exp_samples: [] }
      - eval_time: 22m
        expr: count by (alertname, process) (ALERTS{alertstate="firing", severity="page"})
        exp_samples:
          - { labels: '{alertname="IdempotencyOutcomeUnknown", process="pay"}', value: 1 }
          - { labels: '{alertname="IdempotencyOutcomeUnknown", process="job"}', value: 1 }
          - { labels: '{alertname="IdempotencyRecordUnreadable", process="pay"}', value: 1 }

  - name: the first trouble with a follow-up fires, on an old series or a new one, and the alert then ends
    interval: 1m
    input_series:
      - series: idempotency_no_return_total{job="app", process="old"}
        values: 0x20 1x30
      - series: idempotency_no_return_total{job="app", process="new"}
        values: _x21 1x30
      - series: idempotency_follow_ups_total{job="app", name="old", state="failed"}
        values: 0x20 1x30
      - series: idempotency_follow_ups_total{job="app", name="new", state="failed"}
        values: _x21 1x30
      - series: idempotency_follow_ups_total{job="app", name="old", state="overdue"}
        values: 0x20 1x30
      - series: idempotency_follow_ups_total{job="app", name="new", state="overdue"}
        values: _x21 1x30
      - series: idempotency_follow_ups_total{job="app", name="calm", state="due"}
        values: 0+5x51
      - series: idempotency_follow_ups_total{job="app", name="calm", state="done"}
        values: 0+5x51
      - series: idempotency_follow_ups_total{job="app", name="calm", state="failed"}
        values: 0x51
      - series: idempotency_undone_total{job="app", process="calm"}
        values: 0+1x51
    promql_expr_test:
      - { eval_time: 20m, expr: ALERTS, exp_samples: [] }
      - { eval_time: 35m, expr: ALERTS, exp_samples: [] }
      - eval_time: 22m
        expr: count by (alertname, process, name) (ALERTS{alertstate="firing"})
        exp_samples:
          - { labels: '{alertname="IdempotencyNoReturn", process="old"}', value: 1 }
          - { labels: '{alertname="IdempotencyNoReturn", process="new"}', value: 1 }
          - { labels: '{alertname="IdempotencyFollowUpFailed", name="old"}', value: 1 }
          - { labels: '{alertname="IdempotencyFollowUpFailed", name="new"}', value: 1 }
          - { labels: '{alertname="IdempotencyFollowUpOverdue", name="old"}', value: 1 }
          - { labels: '{alertname="IdempotencyFollowUpOverdue", name="new"}', value: 1 }

  - name: bad keys fire if they go on, even with no good ones, and not if they are rare or stop
    interval: 1m
    input_series:
      - series: idempotency_rejections_total{job="app", process="broken", code="IDEMPOTENCY_KEY_REQUIRED"}
        values: 0+5x20
      - { series: 'idempotency_misses_total{job="app", process="broken"}', values: 0x20 }
      - series: idempotency_rejections_total{job="app", process="rare", code="IDEMPOTENCY_KEY_INVALID"}
        values: 0+5x20
      - { series: 'idempotency_misses_total{job="app", process="rare"}', values: 0+1000x20 }
      - series: idempotency_rejections_total{job="app", process="once", code="IDEMPOTENCY_KEY_INVALID"}
        values: 0 0 1x18
      - { series: 'idempotency_misses_total{job="app", process="once"}', values: 0x20 }
    promql_expr_test:
      - eval_time: 20m
        expr: count by (alertname, process) (count_over_time(ALERTS{alertstate="firing"}[20m]))
        exp_samples:
          - { labels: '{alertname="IdempotencyBadKeys", process="broken"}', value: 1 }

  - name: faults that go on fire, and a short blip of each does not
    interval: 15s
    input_series:
      - { series: 'idempotency_store_errors_total{job="failing"}', values: 0+1x80 }
      - { series: 'idempotency_store_errors_total{job="blip"}', values: 0x8 1 1 2x70 }
      - { series: 'idempotency_mismatches_total{job="failing"}', values: 0+1x80 }
      - { series: 'idempotency_misses_total{job="failing"}', values: 0+1x80 }
      - { series: 'idempotency_mismatches_total{job="blip"}', values: 0x8 1 1 2x70 }
      - { series: 'idempotency_misses_total{job="blip"}', values: 0+1x80 }
      - { series: 'idempotency_lost_leases_total{job="failing"}', values: 0x8 1x72 }
      - { series: 'idempotency_lost_leases_total{job="blip"}', values: 0x80 }
      - series: idempotency_store_duration_seconds_bucket{job="failing", le="0.1"}
        values: 0+9x80
      - series: idempotency_store_duration_seconds_bucket{job="failing", le="0.5"}
        values: 0+10x80
      - series: idempotency_store_duration_seconds_bucket{job="failing", le="+Inf"}
        values: 0+10x80
    promql_expr_test:
      - eval_time: 20m
        expr: count by (alertname, job) (count_over_time(ALERTS{alertstate="firing"}[20m]))
        exp_samples:
          - { labels: '{alertname="IdempotencyStoreFailing", job="failing"}', value: 1 }
          - { labels: '{alertname="IdempotencyKeysReused", job="failing"}', value: 1 }
          - { labels: '{alertname="IdempotencyLeaseLost", job="failing"}', value: 1 }
          - { labels: '{alertname="IdempotencyStoreSlow", job="failing"}', value: 1 }
