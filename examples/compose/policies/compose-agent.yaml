# The network `default` of compose.yaml, which is the agent's way out.
version: 1

allow:
  - host: api.example.com
    ports: [443]
    reason: The model

tests:
  - allow: https://api.example.com/v1/messages
  - deny: https://paste.example.com/
