# A nightly job: it reads a private database and a partner's feed, and writes to one bucket.
#
#   outgate run --policy examples/data-job.yaml -- COMMAND
version: 1

allow:
  # A name may resolve to a private address only within its `private` ranges.
  - id: warehouse
    host: warehouse.corp.example.com
    ports: [5432]
    private: [10.20.0.0/16]
    reason: The job reads yesterday's orders

  # What has no name is allowed by address, and always with ports.
  - id: brokers
    cidr: 10.30.4.0/24
    ports: [9092]
    reason: Progress events go to the queue

  # One bucket by its own name. A wildcard here would take in every other customer's.
  - id: reports
    host: https://acme-reports.storage.example.com
    reason: Finished reports are stored here

  # For access that should end by itself, add a date: `expires: 2031-03-31`.
  - https://feed.example.org

limits:
  connections: 64
  upload: 5 GB
  bandwidth: 50 MB/s

tests:
  - allow: warehouse.corp.example.com:5432
  - allow: 10.30.4.7:9092
  - allow: https://acme-reports.storage.example.com/
  - deny: warehouse.corp.example.com:22
  - deny: 10.30.5.7:9092
  - deny: https://other.storage.example.com/
