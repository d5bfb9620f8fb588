# Alerts for Outgate's daemon. Scrape its --metrics address in a job named `outgate`.
groups:
  - name: outgate
    rules:
      - alert: OutgateDown
        expr: up{job="outgate"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer"
          description: Without the daemon its sandboxes have no network. Read its log.
      - alert: OutgateJournalUnwritable
        expr: outgate_journal_writable == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot write its journal"
          description: New connections are refused. Check the disk, and whether an exporter lags.
      - alert: OutgateTampering
        expr: increase(outgate_tamperings_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "A program got in front of the filter on {{ $labels.instance }}"
          description: The journal's tamper records name the sandbox.
      - alert: OutgateQuarantineStanding
        expr: outgate_standing_quarantines > 0
        labels: {severity: warning}
        annotations:
          summary: "New sandboxes on {{ $labels.instance }} may start in quarantine"
          description: "`outgate ps` shows which, and `outgate release` ends it."
      - alert: OutgateWorkerUnfenced
        expr: outgate_worker_fenced == 0
        labels: {severity: warning}
        annotations:
          summary: "The worker on {{ $labels.instance }} has no connect filter"
          description: The daemon's log says why, as it starts.
      - alert: OutgateRestarting
        expr: increase(outgate_restarts_total[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.process }} keeps dying on {{ $labels.instance }}"
          description: Read the daemon's log.
      - alert: OutgatePolicyRejected
        expr: outgate_rejected_policies > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} runs an older policy than its files"
          description: "`outgate reload` says why."
      - alert: OutgateMetadataProbed
        # A reason's series begins with its first event, which `increase` alone would miss.
        expr: |
          sum by (job, instance) (
            increase(outgate_verdicts_total{reason="metadata"}[15m]) > 0
            or (outgate_verdicts_total{reason="metadata"} > 0
                unless outgate_verdicts_total{reason="metadata"} offset 15m)
          )
        labels: {severity: warning}
        annotations:
          summary: "A sandbox on {{ $labels.instance }} tried a metadata endpoint"
          description: "It was refused. `outgate log --denied --since 15m` names the sandbox."
      - alert: OutgateDenialFlood
        expr: sum by (job, instance) (rate(outgate_verdicts_total{verdict="deny"}[5m])) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} denies more than 10 attempts a second"
          description: "`outgate top --denied` shows who, and what."
      - alert: OutgateShareSpent
        expr: |
          sum by (job, instance) (
            increase(outgate_verdicts_total{reason="journal-share"}[15m]) > 0
            or (outgate_verdicts_total{reason="journal-share"} > 0
                unless outgate_verdicts_total{reason="journal-share"} offset 15m)
            or increase(outgate_kernel_drops_total{reason="journal-share"}[15m]) > 0
          )
        labels: {severity: warning}
        annotations:
          summary: "A sandbox on {{ $labels.instance }} has spent its share of the journal"
          description: "Its new traffic is refused. `outgate top --denied` names it."
      - alert: OutgatePortsScarce
        expr: |
          sum by (job, instance) (
            increase(outgate_verdicts_total{reason="port-limit"}[15m]) > 0
            or (outgate_verdicts_total{reason="port-limit"} > 0
                unless outgate_verdicts_total{reason="port-limit"} offset 15m)
          )
        labels: {severity: warning}
        annotations:
          summary: "Connections on {{ $labels.instance }} are refused for want of ports"
          description: "`outgate top --denied` names the sandbox and the destination."
      - alert: OutgateLargeUpload
        # Bytes count as they pass, so this fires while the connection is still open.
        expr: increase(outgate_bytes_total{direction="out"}[15m]) > 5e9
        labels: {severity: warning}
        annotations:
          summary: "Sandboxes on {{ $labels.instance }} sent over 5 GB in 15 minutes"
          description: "`outgate log --summary --since 15m` shows where to."
      - alert: OutgateJournalSlow
        expr: histogram_quantile(0.99, rate(outgate_commit_seconds_bucket[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Connections on {{ $labels.instance }} wait for the journal"
          description: Check the disk under the state folder.
      - alert: OutgateExportLagging
        expr: outgate_export_lag_seconds > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Exporter {{ $labels.exporter }} on {{ $labels.instance }} is behind"
          description: Once its backlog fills the journal, new connections are refused.
      - alert: OutgateExportRestarting
        expr: increase(outgate_export_restarts_total[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "Exporter {{ $labels.exporter }} keeps dying on {{ $labels.instance }}"
          description: Read the daemon's log.
      - alert: OutgateExportRefused
        expr: increase(outgate_export_refused_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The receiver of {{ $labels.exporter }} refused records from {{ $labels.instance }}"
          description: They are kept as dead letters, each with the receiver's reason.
      - alert: OutgateExportMissing
        expr: increase(outgate_export_missing_total[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Records left {{ $labels.instance }} before {{ $labels.exporter }} read them"
          description: "`outgate log verify` names the place."
