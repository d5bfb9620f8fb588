apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: outgate
  namespace: outgate
spec:
  template:
    spec:
      containers:
        - name: installer
          args: [cni, uninstall, --watch]
          readinessProbe:
            exec:
              command: [outgate, cni, uninstall, --check]
