groups:
  - name: kvblend
    rules:
      - alert: BlendedAnswersDisagree
        expr: >-
          sum by (model_name) (increase(kvblend:audit_disagreements_total[6h]))
          > 0.2 * sum by (model_name) (increase(kvblend:audits_total[6h]))
          and sum by (model_name) (increase(kvblend:audit_disagreements_total[6h])) >= 4
        labels: {severity: warning}
        annotations:
          summary: Exact prefill disagrees with over a fifth of the audited answers of {{ $labels.model_name }}.
          description: GET /v1/audits shows a tenant's audits, and which of its collections now get more recomputed.
