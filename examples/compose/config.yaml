# The part of the daemon's config that compose.yaml needs.
secrets:
  - name: MODEL_KEY
    host: api.example.com
    file: /etc/outgate/model.key
