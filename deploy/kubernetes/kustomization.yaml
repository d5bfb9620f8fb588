# Installs Outgate on every Linux node. docs/kubernetes.md says what to edit, and how to remove it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [base]
