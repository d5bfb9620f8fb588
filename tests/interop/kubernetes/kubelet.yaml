apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication:
  anonymous: {enabled: true}
  webhook: {enabled: false}
authorization: {mode: AlwaysAllow}
# The lab's resolver stands in for cluster DNS.
clusterDNS: [198.51.100.53]
clusterDomain: cluster.local
resolvConf: ""
syncFrequency: 3s
nodeStatusUpdateFrequency: 2s

# Leave the machine alone, and do not judge it.
protectKernelDefaults: true
cgroupsPerQOS: false
enforceNodeAllocatable: []
makeIPTablesUtilChains: false
oomScoreAdj: 0
volumePluginDir: /run/volume-plugins
failSwapOn: false
localStorageCapacityIsolation: false
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 1Mi}
