# The options of the gateway: `man outgate-daemon` lists them all. A flag or an OUTGATE_ variable
# beats this file, and a relative path starts from its folder. Run `outgate reload` after a change.
version: 1

# The policy that no sandbox exceeds.
#ceiling: ceiling.yaml

# Upstream DNS servers, in place of those in /etc/resolv.conf.
#resolver: [192.0.2.53]

# Where to serve /metrics, /healthz and /readyz.
#metrics: 127.0.0.1:9464

# The journal's size limit.
#journal_size: 2 GB

# How much of it one sandbox may write at once, and again each day.
#journal_share: 500 MB

# Where to send the journal.
#export:
#  - name: siem
#    to: syslog+tls://logs.example.com
