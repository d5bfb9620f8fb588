# A coding agent: it talks to its model, works on repositories, and installs from the company's mirror.
#
#   outgate run --policy examples/coding-agent.yaml -- COMMAND
version: 1

allow:
  # Both take uploads under any account's key, so code that brings its own can send data there.
  - preset: anthropic
  - preset: github

  # `outgate policy init` finds the registries and mirrors that your project uses.
  - id: mirror
    host: https://mirror.example.com
    reason: Dependencies come from the read-only mirror

  # Every name below docs.example.com, and the name itself.
  - .docs.example.com

deny:
  # A deny wins over any allow, including one that a later layer or a grant adds.
  - gist.github.com
  - preset: doh

limits:
  upload: 200 MB # prompts and pushes fit; a copy of the disk does not
  wildcard_names: 100 # a name can carry data too

tests:
  - allow: https://api.anthropic.com/
  - allow: https://github.com/
  - allow: https://mirror.example.com/
  - allow: docs.example.com
  - deny: http://mirror.example.com/
  - deny: gist.github.com
  - deny: dns.google
