apiVersion: v1
kind: Namespace
metadata:
  name: outgate
  labels:
    pod-security.kubernetes.io/enforce: privileged
