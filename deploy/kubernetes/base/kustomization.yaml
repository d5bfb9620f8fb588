apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: outgate

resources:
  - namespace.yaml
  - daemonset.yaml

configMapGenerator:
  - name: outgate-config
    files: [config.yaml, ceiling.yaml]
  - name: outgate-policies
    files: [policies/agent.yaml]

generatorOptions:
  # With a suffix, each change of policy would restart the daemons and reset every connection.
  disableNameSuffixHash: true

# Where you pushed the Containerfile's image.
images:
  - name: outgate
    newName: outgate
    newTag: 0.1.0
