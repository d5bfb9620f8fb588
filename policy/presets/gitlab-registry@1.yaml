note: >-
  Container images on GitLab.com, and all of gitlab.com, which issues the tokens. Code that brings
  its own token can push data out. Layers that redirect to Google's shared storage are left out.
allow:
  - gitlab.com
  - registry.gitlab.com
  - cdn.registry.gitlab-static.net
