# Beside the sections below, the top level takes the keys of `kvrelay serve --config`, so that file is a values file:
#
#   prefill: 2
#   decode: 2
#   decode-tensor-parallel-size: 2
#
# Four defaults differ from serve's: device cuda, frontends 2, log-format json, placement-timeout-s 1800.
#
# `engine: vllm` needs an image built with `--target vllm`, and `vllm-python` then defaults to that image's.
# The parallel sizes in `vllm-args`, `prefill-vllm-args` and `decode-vllm-args` multiply a worker's devices.

# A hub name, or a folder that every pod has. Required.
model: ""

# New settings replace the workers one at a time. If one has to go before its successor has a pod, and nothing else
# would serve, the change waits for that pod. true: it stops the worker instead.
allow-downtime: false

# The tenants, which go into a Secret. The frontends follow an upgrade of them with no restart, and the chart's API key
# stays, as an admin's. Give a tenants file with `--set-file tenants=FILE`, or what it has under `tenants`:
#
#   tenants:
#     coding: {keys: ["sha256:9f86d0..."], weight: 3, priority: interactive}
#     evals: {keys: ["sha256:fd61a0..."], priority: batch, tokens-per-minute: 2000000}
#
# Quote a name or a key that YAML would read as a number.

# Built from deploy/Dockerfile. None is published.
image:
  repository: kvrelay
  tag: "" # Default: the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: [] # Names of Secrets.

# separate: prefill pods and decode pods. KV blocks cross the network, which needs RDMA to be fast.
# shared: pods with several GPUs hold both roles. Within a pod, KV blocks cross by NVLink or PCIe.
topology: separate

gpuResource: nvidia.com/gpu

rdma:
  resource: "" # What the device plugin calls it, such as rdma/hca_shared_devices_a. It also turns on IPC_LOCK.
  count: 1 # For each worker pod.

# `all` applies to every pod, and then a group's own entry: maps are merged, and lists are joined. Each takes
# labels, annotations, env, resources, sharedMemory, volumes, volumeMounts, nodeSelector, tolerations, affinity,
# topologySpreadConstraints, priorityClassName, runtimeClassName, schedulerName, serviceAccountName,
# podSecurityContext, securityContext, readinessProbe and livenessProbe.
# The last three groups also take `devices`, the GPUs in each pod.
# Memory that is given as only a request or only a limit is both. The default is 24Gi for each GPU, and the workers pin
# up to 40% of the limit for the KV cache's host tier, unless `kv-host-gb` or `kv-host-blocks` sizes it.
pods:
  all: {}
  head: {}
  frontend: {}
  prefill: {} # Default devices: those of one worker. With fewer, a worker spans several pods.
  decode: {}
  shared: {} # Default devices: those of one worker of each role.

# The hub's cache. Default: an emptyDir, so each new pod downloads the model, and a worker pod any draft model too.
modelCache:
  size: "" # Makes a ReadWriteMany claim of this size.
  storageClassName: ""
  volume: {} # Or any volume source, such as persistentVolumeClaim or hostPath.

# A volume for the KV cache's disk tier, in each worker pod. Off by default, as its files give prompts away.
# It is mounted at `kv-disk-dir`, /kv-cache by default, and each worker keeps up to `kv-disk-gb` there.
kvDisk:
  volume: {} # Such as emptyDir, hostPath or persistentVolumeClaim. User 1000 must be able to write to it.

# A volume with LoRA adapters' folders. It is mounted read-only at /adapters, in the head and in each worker pod:
#
#   lora-modules: {support: /adapters/support/step-500, sql: org/sql-lora}
#
# An upgrade of `lora-modules` changes no pod. A hub name needs no volume.
adapters:
  volume: {} # Such as persistentVolumeClaim, nfs or csi. User 1000 must be able to read it.

# Each `name` is an existing Secret in the release's namespace.
secrets:
  apiKey:
    enabled: true # false, like no-api-key: anyone who reaches the Service may use it.
    name: "" # Default: the chart's own Secret, with `api-key` or a key that is made once.
    key: api-key # Its entry: one key a line, or a JSON list. The frontends follow your edits.
    scrapeKey: "" # If that has several: an entry with just one of them, for Prometheus.
  tenants:
    name: "" # In place of `tenants`.
    key: tenants.yaml # Its entry: a tenants file. The frontends follow your edits.
  hubToken:
    name: ""
    key: token
  rayToken:
    name: "" # KubeRay reads its key auth_token. Default: a token that is made once.

# Its port is `port`, 8000 by default.
service:
  type: ClusterIP
  annotations: {}

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecretName: ""
  annotations: {}

# The release's pods reach each other. From outside them, only these two ways in are open.
# No way out is closed, so the hub and a collector of traces need no rule.
networkPolicy:
  enabled: true
  clients: [] # Peers that may reach the API, Prometheus among them. Default: all.
  operator: # Peers that may reach Ray's API on the head.
    - namespaceSelector: {}
      podSelector:
        matchLabels:
          app.kubernetes.io/component: kuberay-operator

disruptionBudget:
  enabled: true
  maxUnavailable: 1 # In each group.
  protectHead: false # true: a drain of the head's node waits until you delete the pod.

monitoring:
  scrape: false # A ScrapeConfig for the Prometheus operator.
  interval: 15s
  alerts: false # A PrometheusRule.
  labels: {} # On those two, for Prometheus's selectors.
  dashboard: false # A ConfigMap for Grafana's sidecar.
  dashboardLabels:
    grafana_dashboard: "1"

ray:
  version: 2.61.0 # The image's.
  idleTimeoutSeconds: 300 # A pod that has held no worker for this long is removed.
  autoscalerMemory: 1Gi # In Mi or Gi, from 500Mi. Ray's autoscaler is restarted when it holds three quarters of it.
  suspend: false # true removes every pod.
  gcsFaultTolerance: {} # KubeRay's gcsFaultToleranceOptions.
