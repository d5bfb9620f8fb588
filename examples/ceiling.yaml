# An organisation's ceiling: the most that any sandbox may reach, whatever its own policy says.
# It opens nothing by itself; a connection needs the consent of both.
#
#   outgate daemon --ceiling examples/ceiling.yaml
version: 1

allow:
  # The vendors that the organisation has approved.
  - preset: anthropic
  - preset: openai
  - preset: github
  - feed.example.org

  # Its own public services. Written by name, the ceiling also bounds what can be looked up.
  - .example.com

  # A private address needs the ceiling's consent too, for these ports only.
  - id: databases
    host: "*.corp.example.com"
    ports: [5432]
    private: [10.20.0.0/16]
  - id: brokers
    cidr: 10.30.4.0/24
    ports: [9092]

deny:
  - .prod.corp.example.com
  - preset: doh

# Each caps the sandbox's own limit.
limits:
  connections: 1024
  upload: 10 GB

tests:
  - allow: https://mirror.example.com/
  - allow: warehouse.corp.example.com:5432
  - deny: orders.prod.corp.example.com:5432
  - deny: pastebin.com
  - deny: dns.google
