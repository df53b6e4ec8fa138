model: meta-llama/Llama-3.3-70B-Instruct
revision: "1.10"
served-model-name: "llama: {{ 70b }}"
name: llama
host: 0.0.0.0
port: 80
prefill: 4
decode: 3
frontends: 3
prefill-tensor-parallel-size: 2
decode_tensor_parallel_size: 4
planner: true
ttft-target-ms: 1500
itl-target-ms: 32.5
min-prefill: 3
min-decode: 3
min-devices: 18
max-devices: 32
require-fast-transfer: true
gpu-memory-utilization: 0.85
max-model-len: null
max-request-bytes: 67108864
allowed-origins: [https://a.example, https://b.example]
drain-timeout-s: 120.5
chat-template: |
  {% for message in messages %}{{ message.content }}
  {% endfor %}

image: {repository: registry.example/kvrelay, tag: "7", pullPolicy: Always, pullSecrets: [registry]}
topology: separate
gpuResource: nvidia.com/gpu
rdma: {resource: rdma/hca_shared_devices_a, count: 2}
pods:
  all:
    labels: {team: inference}
    annotations: {note: "yes"}
    env: {UCX_TLS: all, LARGE: 33554432, POD: {fieldRef: {fieldPath: metadata.name}}}
    tolerations: [{key: dedicated, operator: Exists}]
    podSecurityContext: {runAsUser: 2000}
    volumes: [{name: certificates, configMap: {name: certificates}}]
    volumeMounts: [{name: certificates, mountPath: /certificates}]
  head:
    priorityClassName: system-cluster-critical
    serviceAccountName: default
    resources: {limits: {cpu: 1, memory: 4Gi}}
  frontend:
    readinessProbe: {httpGet: {path: /health, port: 8000}, periodSeconds: 2}
    topologySpreadConstraints:
      - {maxSkew: 1, topologyKey: topology.kubernetes.io/zone, whenUnsatisfiable: ScheduleAnyway}
  prefill:
    devices: 4
    nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
    env: {UCX_TLS: "rc,cuda_copy,cuda_ipc"}
    resources: {requests: {cpu: 500m, memory: 200Gi}}
    sharedMemory: 16Gi
    securityContext: {runAsGroup: 2000}
  decode:
    schedulerName: volcano
    runtimeClassName: nvidia
    livenessProbe: {tcpSocket: {port: 52365}}
    affinity:
      nodeAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          nodeSelectorTerms: [{matchExpressions: [{key: pool, operator: In, values: [h200]}]}]
modelCache: {size: 500Gi, storageClassName: nfs}
secrets:
  apiKey: {enabled: true, name: keys, key: inference}
  hubToken: {name: hub, key: token}
  rayToken: {name: ray}
service: {type: LoadBalancer, annotations: {internal: "true"}}
ingress: {enabled: true, className: traefik, host: llm.example, tlsSecretName: tls, annotations: {a: b}}
networkPolicy:
  enabled: true
  clients: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: apps}}}]
  operator: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: ray-system}}}]
disruptionBudget: {enabled: true, maxUnavailable: 1, protectHead: true}
monitoring:
  scrape: true
  interval: 30s
  alerts: true
  labels: {release: prometheus}
  dashboard: true
  dashboardLabels: {grafana_dashboard: "1"}
ray:
  version: 2.61.0
  idleTimeoutSeconds: 600
  suspend: false
  gcsFaultTolerance:
    redisAddress: redis:6379
    redisPassword: {valueFrom: {secretKeyRef: {name: redis, key: password}}}
