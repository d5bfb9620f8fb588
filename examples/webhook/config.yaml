# For receiver.py on the daemon's own machine. See docs/webhook.md.
version: 1
approvals:
  webhook:
    url: http://127.0.0.1:8098/webhook
    secret_file: webhook.key
    listen: 127.0.0.1:8099
