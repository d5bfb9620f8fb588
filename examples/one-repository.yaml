# A coding agent on a short leash: it clones one repository, installs packages, calls a model with a
# key that it cannot read, and pushes one branch.
#
#   export MODEL_API_KEY=...
#   outgate run --policy examples/one-repository.yaml \
#       --secret MODEL_API_KEY@model.example.com -- COMMAND
#
# The command finds a placeholder in MODEL_API_KEY; the gateway sends the key in its place, to that
# host alone. A forge's token goes the same way: --secret GIT_TOKEN@git.example.com
version: 1

allow:
  # No other repository can be fetched, and no other branch or tag pushed.
  - id: forge
    host: git.example.com
    git:
      - repo: acme/app
        push: [refs/heads/agent/fix]

  # Packages come in, and none can be published.
  - id: mirror
    host: mirror.example.com
    http:
      - methods: [GET, HEAD]

  # The model answers. The same host's file uploads and account settings stay closed.
  - id: model
    host: model.example.com
    http:
      - methods: [POST]
        path: /v1/messages

limits:
  upload: 200 MB # prompts and pushes fit; a copy of the disk does not

tests:
  - allow: https://git.example.com/acme/app.git/info/refs?service=git-upload-pack
  - deny: https://git.example.com/acme/payroll.git/info/refs?service=git-upload-pack
  - allow: https://git.example.com/acme/app
    push: refs/heads/agent/fix
  - deny: https://git.example.com/acme/app
    push: refs/heads/main
  - deny: git.example.com:22
  - allow: https://mirror.example.com/simple/greeter/
  - deny: https://mirror.example.com/upload/
    method: POST
  - allow: https://model.example.com/v1/messages
    method: POST
  - deny: https://model.example.com/v1/files
    method: POST
