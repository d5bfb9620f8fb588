# The options of the gateway: `man outgate-daemon` lists them all. A flag or an OUTGATE_ variable
# beats this file, and a relative path starts from its folder. Run `outgate reload` after a change.
version: 1

# The policy that no sandbox exceeds.
#ceiling: ceiling.yaml

# Groups of the host that may use Outgate without sudo. Set a ceiling before you give `user`.
#roles: {admin: wheel, approver: security, user: developers, auditor: soc}

# The most that one person with the role `user` can hold.
#user_limits: {sandboxes: 8, memory: 8 GiB, cpus: 4, pids: 4096, disk: 16 GiB, images: 16 GiB}

# How long a connection under `ask` waits, and the longest grant that an approver can give.
#approvals: {hold: 60s, longest: 8h}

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
