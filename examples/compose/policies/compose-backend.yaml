# The network `backend` of compose.yaml. It is internal, so only `peer` rules open anything.
version: 1

allow:
  - peer: db
    ports: [5432]
    reason: The agent's tests need a database

tests:
  - allow: db:5432
  - deny: peer:agent:8000
    reason: The database has no business with the dev server
