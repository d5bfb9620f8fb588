# For `promtool test rules`: each alert is silent at one time and fires at another.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - series: 'up{job="outgate", instance="host-3"}'
        values: 1 1 1 1 1 1 0x30
    alert_rule_test:
      - {alertname: OutgateDown, eval_time: 7m}
      - alertname: OutgateDown
        eval_time: 9m
        exp_alerts:
          - exp_labels: {job: outgate, instance: host-3, severity: critical}
            exp_annotations:
              summary: "host-3 does not answer"
              description: "Without the daemon its sandboxes have no network. Read its log."
  - interval: 1m
    input_series:
      - series: 'outgate_journal_writable{job="outgate", instance="host-3"}'
        values: 1x5 0x30
    alert_rule_test:
      - {alertname: OutgateJournalUnwritable, eval_time: 6m}
      - alertname: OutgateJournalUnwritable
        eval_time: 8m
        exp_alerts:
          - exp_labels: {job: outgate, instance: host-3, severity: critical}
            exp_annotations:
              summary: "host-3 cannot write its journal"
              description: "New connections are refused. Check the disk, and whether an exporter lags."
  - interval: 1m
    input_series:
      - series: 'outgate_tamperings_total{job="outgate", instance="host-3"}'
        values: 0x5 1x30
    alert_rule_test:
      - {alertname: OutgateTampering, eval_time: 5m}
      - alertname: OutgateTampering
        eval_time: 7m
        exp_alerts:
          - exp_labels: {job: outgate, instance: host-3, severity: critical}
            exp_annotations:
              summary: "A program got in front of the filter on host-3"
              description: "The journal's tamper records name the sandbox."
  - interval: 1m
    input_series:
      - series: 'outgate_restarts_total{job="outgate", instance="host-3", process="worker"}'
        values: 0x5 1x5 2+1x20
    alert_rule_test:
      - {alertname: OutgateRestarting, eval_time: 10m}
      - alertname: OutgateRestarting
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: outgate, instance: host-3, process: worker, severity: warning}
            exp_annotations:
              summary: "The worker keeps dying on host-3"
              description: "Read the daemon's log."
  - interval: 1m
    input_series:
      - series: 'outgate_rejected_policies{job="outgate", instance="host-3"}'
        values: 0x5 1x30
    alert_rule_test:
      - {alertname: OutgatePolicyRejected, eval_time: 9m}
      - alertname: OutgatePolicyRejected
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: outgate, instance: host-3, severity: warning}
            exp_annotations:
              summary: "host-3 runs an older policy than its files"
              description: "`outgate reload` says why."
  - interval: 1m
    input_series:
      - series: 'outgate_verdicts_total{job="outgate", instance="host-3", reason="metadata"}'
        values: _x5 1x30
    alert_rule_test:
      - {alertname: OutgateMetadataProbed, eval_time: 25m}
      - alertname: OutgateMetadataProbed
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: outgate, instance: host-3, severity: warning}
            exp_annotations:
              summary: "A sandbox on host-3 tried a metadata endpoint"
              description: "It was refused. `outgate log --denied --since 15m` names the sandbox."
  - interval: 1m
    input_series:
      - series: 'outgate_verdicts_total{job="outgate", instance="host-3", verdict="deny"}'
        values: 0+60x15 2000+1200x30
      - series: 'outgate_verdicts_total{job="outgate", instance="host-3", verdict="allow"}'
        values: 0+9000x45
    alert_rule_test:
      - {alertname: OutgateDenialFlood, eval_time: 15m}
      - alertname: OutgateDenialFlood
        eval_time: 35m
        exp_alerts:
          - exp_labels: {job: outgate, instance: host-3, severity: warning}
            exp_annotations:
              summary: "host-3 denies more than 10 attempts a second"
              description: "`outgate top --denied` shows who, and what."
  - interval: 1m
    input_series:
      - series: 'outgate_commit_seconds_bucket{job="outgate", instance="host-3", le="0.01"}'
        values: 0+100x15 1500x30
      - series: 'outgate_commit_seconds_bucket{job="outgate", instance="host-3", le="1"}'
        values: 0+100x45
      - series: 'outgate_commit_seconds_bucket{job="outgate", instance="host-3", le="+Inf"}'
        values: 0+100x45
    alert_rule_test:
      - {alertname: OutgateJournalSlow, eval_time: 15m}
      - alertname: OutgateJournalSlow
        eval_time: 30m
        exp_alerts:
          - exp_labels: {job: outgate, instance: host-3, severity: warning}
            exp_annotations:
              summary: "Connections on host-3 wait for the journal"
              description: "Check the disk under the state folder."
  - interval: 1m
    input_series:
      - series: 'outgate_export_lag_seconds{job="outgate", instance="host-3", exporter="siem"}'
        values: 0+60x30
    alert_rule_test:
      - {alertname: OutgateExportLagging, eval_time: 8m}
      - alertname: OutgateExportLagging
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: outgate, instance: host-3, exporter: siem, severity: warning}
            exp_annotations:
              summary: "Exporter siem on host-3 is behind"
              description: "Once its backlog fills the journal, new connections are refused."
  - interval: 1m
    input_series:
      - series: 'outgate_export_restarts_total{job="outgate", instance="host-3", exporter="siem"}'
        values: 0x5 1x5 2+1x20
    alert_rule_test:
      - {alertname: OutgateExportRestarting, eval_time: 10m}
      - alertname: OutgateExportRestarting
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: outgate, instance: host-3, exporter: siem, severity: warning}
            exp_annotations:
              summary: "Exporter siem keeps dying on host-3"
              description: "Read the daemon's log."
  - interval: 1m
    input_series:
      - series: 'outgate_export_refused_total{job="outgate", instance="host-3", exporter="siem"}'
        values: 0x5 1x30
    alert_rule_test:
      - {alertname: OutgateExportRefused, eval_time: 5m}
      - alertname: OutgateExportRefused
        eval_time: 7m
        exp_alerts:
          - exp_labels: {job: outgate, instance: host-3, exporter: siem, severity: warning}
            exp_annotations:
              summary: "The receiver of siem refused records from host-3"
              description: "They are kept as dead letters, each with the receiver's reason."
  - interval: 1m
    input_series:
      - series: 'outgate_export_missing_total{job="outgate", instance="host-3", exporter="siem"}'
        values: 0x5 1x30
    alert_rule_test:
      - {alertname: OutgateExportMissing, eval_time: 5m}
      - alertname: OutgateExportMissing
        eval_time: 7m
        exp_alerts:
          - exp_labels: {job: outgate, instance: host-3, exporter: siem, severity: critical}
            exp_annotations:
              summary: "Records left host-3 before siem read them"
              description: "`outgate log verify` names the place."
  - interval: 1m
    input_series:
      - series: 'outgate_worker_fenced{job="outgate", instance="host-3"}'
        values: 1x5 0x30
    alert_rule_test:
      - {alertname: OutgateWorkerUnfenced, eval_time: 4m}
      - alertname: OutgateWorkerUnfenced
        eval_time: 8m
        exp_alerts:
          - exp_labels: {job: outgate, instance: host-3, severity: warning}
            exp_annotations:
              summary: "The worker on host-3 has no connect filter"
              description: "The daemon's log says why, as it starts."
  - interval: 1m
    input_series:
      - series: 'outgate_verdicts_total{job="outgate", instance="host-3", reason="journal-share"}'
        values: _x20 1x30
    alert_rule_test:
      - {alertname: OutgateShareSpent, eval_time: 19m}
      - alertname: OutgateShareSpent
        eval_time: 22m
        exp_alerts:
          - exp_labels: {job: outgate, instance: host-3, severity: warning}
            exp_annotations:
              summary: "A sandbox on host-3 has spent its share of the journal"
              description: "Its new traffic is refused. `outgate top --denied` names it."
  - interval: 1m
    input_series:
      - series: 'outgate_verdicts_total{job="outgate", instance="host-3", reason="port-limit"}'
        values: _x20 1x30
    alert_rule_test:
      - {alertname: OutgatePortsScarce, eval_time: 19m}
      - alertname: OutgatePortsScarce
        eval_time: 22m
        exp_alerts:
          - exp_labels: {job: outgate, instance: host-3, severity: warning}
            exp_annotations:
              summary: "Connections on host-3 are refused for want of ports"
              description: "`outgate top --denied` names the sandbox and the destination."
  - interval: 1m
    input_series:
      - series: 'outgate_bytes_total{job="outgate", instance="host-3", direction="out"}'
        values: 0+1000000x20 9000000000x10
    alert_rule_test:
      - {alertname: OutgateLargeUpload, eval_time: 19m}
      - alertname: OutgateLargeUpload
        eval_time: 22m
        exp_alerts:
          - exp_labels: {job: outgate, instance: host-3, direction: out, severity: warning}
            exp_annotations:
              summary: "Sandboxes on host-3 sent over 5 GB in 15 minutes"
              description: "`outgate log --summary --since 15m` shows where to."
  - interval: 1m
    input_series:
      - series: 'outgate_standing_quarantines{job="outgate", instance="host-3"}'
        values: 0x20 1x5 0x5
    alert_rule_test:
      - {alertname: OutgateQuarantineStanding, eval_time: 19m}
      - alertname: OutgateQuarantineStanding
        eval_time: 22m
        exp_alerts:
          - exp_labels: {job: outgate, instance: host-3, severity: warning}
            exp_annotations:
              summary: "New sandboxes on host-3 may start in quarantine"
              description: "`outgate ps` shows which, and `outgate release` ends it."
      - {alertname: OutgateQuarantineStanding, eval_time: 29m}
