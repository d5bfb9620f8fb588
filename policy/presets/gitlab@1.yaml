note: >-
  Git over HTTPS and the API of GitLab.com. It reaches every account's content, and code that brings
  its own token can push data out. Downloads that redirect to Google's shared storage are left out.
allow:
  - gitlab.com
