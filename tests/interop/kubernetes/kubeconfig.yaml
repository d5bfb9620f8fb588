apiVersion: v1
kind: Config
current-context: lab
contexts:
  - {name: lab, context: {cluster: lab, user: lab}}
clusters:
  - {name: lab, cluster: {server: "https://127.0.0.1:6443", insecure-skip-tls-verify: true}}
users:
  - {name: lab, user: {token: lab}}
