{{/* A group's pod template. Takes `root`, the group's `name`, and the `devices` in each of its pods. */}}
{{- define "kvrelay.pod" -}}
{{- $values := .root.Values -}}
{{- $settings := include "kvrelay.settings" .root | fromJson -}}
{{- $pod := include "kvrelay.podValues" . | fromJson -}}
{{- $drain := get $settings "drain-timeout-s" | float64 | ceil | int -}}
{{- $rdma := and .devices $values.rdma.resource -}}
metadata:
  labels:
    {{- dict "app.kubernetes.io/component" .name | mergeOverwrite ($pod.labels | default dict) (include "kvrelay.selector" .root | fromYaml) | toYaml | nindent 4 }}
  annotations:
    {{- /* KubeRay takes no notice of new tolerations, but does of an annotation. */}}
    {{- $tolerations := dict "kvrelay/tolerations" ($pod.tolerations | default list | toJson | sha256sum | trunc 8) }}
    {{- merge $tolerations ($pod.annotations | default dict) | toYaml | nindent 4 }}
spec:
  # Or a Service named kvrelay would set KVRELAY_PORT=tcp://..., which is read as a setting.
  enableServiceLinks: false
  # Only the autoscaler, beside the head, talks to Kubernetes.
  automountServiceAccountToken: {{ eq .name "head" }}
  terminationGracePeriodSeconds: {{ add $drain 20 }}
  securityContext: {{- toYaml $pod.podSecurityContext | nindent 4 }}
  {{- with $values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  {{- with pick $pod "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" "schedulerName" "serviceAccountName" }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  containers:
    - name: ray
      image: {{ printf "%s:%s" $values.image.repository ($values.image.tag | default .root.Chart.AppVersion) | quote }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      {{- if $rdma }}
      # Kubernetes gives an added capability only to root. This copy of setpriv, from the image, hands it on.
      # The loader takes LD_LIBRARY_PATH from such a program, and on some clusters it is the only way to the driver.
      command: [bash, -c]
      args:
        - >-
          ulimit -n ${RAY_START_ULIMIT_OPEN_FILES:-65536};
          exec setpriv-ipc-lock --inh-caps=+ipc_lock --ambient-caps=+ipc_lock
          env LD_LIBRARY_PATH="$LD_LIBRARY_PATH" bash -c "exec $KUBERAY_GEN_RAY_START_CMD"
      {{- end }}
      {{- if eq .name "head" }}
      ports:
        - {name: gcs-server, containerPort: 6379}
        - {name: dashboard, containerPort: 8265}
        - {name: serve, containerPort: 8000}
      {{- else if eq .name "frontend" }}
      ports:
        - {name: serve, containerPort: 8000}
      {{- end }}
      env:
        {{- range $name, $value := $pod.env }}
        - name: {{ quote $name }}
          {{- if kindIs "map" $value }}
          valueFrom: {{- toYaml $value | nindent 12 }}
          {{- else }}
          value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
          {{- end }}
        {{- end }}
      {{- pick $pod "resources" "securityContext" "readinessProbe" "livenessProbe" "volumeMounts" | toYaml | nindent 6 }}
  volumes:
    - name: shared-memory
      emptyDir: {medium: Memory, sizeLimit: {{ quote $pod.sharedMemory }}}
    - name: model-cache
      {{- if $values.modelCache.size }}
      persistentVolumeClaim: {claimName: {{ .root.Release.Name }}-models}
      {{- else }}
      {{- $values.modelCache.volume | default (dict "emptyDir" dict) | toYaml | nindent 6 }}
      {{- end }}
    {{- with and .devices ($values.kvDisk | default dict).volume }}
    - name: kv-disk
      {{- toYaml . | nindent 6 }}
    {{- end }}
    {{- with and (ne .name "frontend") ($values.adapters | default dict).volume }}
    - name: adapters
      {{- toYaml . | nindent 6 }}
    {{- end }}
    {{- if and .devices (eq (get $settings "engine") "vllm") }}
    - name: vllm-home
      emptyDir: {}
    {{- end }}
    {{- if eq .name "frontend" }}
    {{- /* Even with no-api-key, so that turning keys on or off changes no pod. */}}
    {{- $keys := include "kvrelay.apiKeysRef" .root | fromYaml }}
    - name: api-keys
      secret:
        secretName: {{ quote $keys.name }}
        items: [{key: {{ quote $keys.key }}, path: api-keys}]
    {{- with include "kvrelay.tenantsRef" .root | fromYaml }}
    - name: tenants
      secret:
        secretName: {{ quote .name }}
        items: [{key: {{ quote .key }}, path: tenants.yaml}]
    {{- end }}
    {{- end }}
    {{- with $pod.volumes }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end -}}

{{/* The chart's own choices for a group, then pods.all, then the group's entry. */}}
{{- define "kvrelay.podValues" -}}
{{- $pod := include "kvrelay.podDefaults" . | fromYaml -}}
{{- range $layer := list .root.Values.pods.all (get .root.Values.pods .name) -}}
  {{- range $key, $value := $layer | default dict | deepCopy -}}
    {{- $old := get $pod $key -}}
    {{- if and $old (kindIs "slice" $value) -}}
      {{- $value = concat $old $value -}}
    {{- else if and $old (eq $key "env") -}}
      {{- /* A variable is replaced whole, as a reference cannot have two sources. */ -}}
      {{- range $name, $one := $value }}{{ $_ := set $old $name $one }}{{ end -}}
      {{- $value = $old -}}
    {{- else if and $old (kindIs "map" $value) (not (hasSuffix "Probe" $key)) -}}
      {{- $value = mergeOverwrite $old $value -}}
    {{- end -}}
    {{- $_ := set $pod $key $value -}}
  {{- end -}}
{{- end -}}
{{- /* Memory is given once, as either, and is then both. A default request could exceed the user's limit. */ -}}
{{- /* And with no limit, the workers would size their host tiers from the whole node's memory. */ -}}
{{- $requests := $pod.resources.requests -}}
{{- $limits := $pod.resources.limits -}}
{{- $memory := $limits.memory | default $requests.memory | default (printf "%dGi" (ternary (mul 24 .devices) 8 (gt (int .devices) 0))) -}}
{{- $_ := merge $limits (dict "memory" $memory) -}}
{{- $_ = merge $requests (dict "memory" $memory "cpu" ($limits.cpu | default (max 2 (mul 4 .devices)))) -}}
{{- toJson $pod -}}
{{- end -}}

{{- define "kvrelay.podDefaults" -}}
{{- $values := .root.Values -}}
{{- $settings := include "kvrelay.settings" .root | fromJson -}}
{{- $gpus := and .devices (eq (get $settings "device") "cuda") -}}
{{- $rdma := and .devices $values.rdma.resource -}}
{{- $vllm := and .devices (eq (get $settings "engine") "vllm") -}}
annotations:
  {{- if eq .name "head" }}
  cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
  {{- end }}
  {{- if $rdma }}
  ray.io/overwrite-container-cmd: "true"
  {{- end }}
env:
  RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"
  RAY_SERVE_ENABLE_HA_PROXY: "1"
  RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "3600" # Streams are cut this long after the frontends have changed.
  RAY_SERVE_HAPROXY_MAXCONN: "0" # As many connections as the limit on open files allows.
  RAY_worker_niceness: "0"
  RAY_USAGE_STATS_ENABLED: "0"
  RAY_memory_monitor_refresh_ms: "0" # The pod's limit is the only one.
  RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S: {{ get $settings "drain-timeout-s" | float64 | ceil | add 10 | quote }}
  RAY_LOG_TO_STDERR: "1" # Or the logs stay in files, out of kubectl's reach.
  RAY_BACKEND_LOG_LEVEL: error # It warns of every look-up of an actor that is not there yet.
  RAY_LOGGER_LEVEL: warning
  {{- if eq .name "frontend" }}
  GRPC_VERBOSITY: ERROR # Or it prints each handshake that fails with a collector of traces.
  {{- end }}
  HF_HOME: /cache
  {{- if $vllm }}
  HOME: /vllm-home # vLLM, Triton and FlashInfer compile into it, and the root may be read-only.
  {{- end }}
  {{- if $values.secrets.hubToken.name }}
  HF_TOKEN:
    secretKeyRef: {{ toJson $values.secrets.hubToken }}
  {{- end }}
resources:
  requests: {}
  limits:
    {{- $limits := dict }}
    {{- if $gpus }}{{ $_ := set $limits $values.gpuResource .devices }}{{ end }}
    {{- if $rdma }}{{ $_ := set $limits $values.rdma.resource $values.rdma.count }}{{ end }}
    {{- toYaml $limits | nindent 4 }}
sharedMemory: {{ max 1 (mul 2 .devices) }}Gi
volumeMounts:
  - {name: shared-memory, mountPath: /dev/shm}
  - {name: model-cache, mountPath: /cache}
  {{- if and .devices ($values.kvDisk | default dict).volume }}
  - {name: kv-disk, mountPath: {{ get $settings "kv-disk-dir" | clean | quote }}}
  {{- end }}
  {{- if and (ne .name "frontend") ($values.adapters | default dict).volume }}
  - {name: adapters, mountPath: /adapters, readOnly: true}
  {{- end }}
  {{- if $vllm }}
  - {name: vllm-home, mountPath: /vllm-home}
  {{- end }}
  {{- if eq .name "frontend" }}
  - {name: api-keys, mountPath: /run/secrets/kvrelay, readOnly: true}
  {{- if include "kvrelay.tenantsRef" .root }}
  - {name: tenants, mountPath: /run/secrets/kvrelay-tenants, readOnly: true}
  {{- end }}
  {{- end }}
{{- if $gpus }}
tolerations:
  - {key: {{ quote $values.gpuResource }}, operator: Exists, effect: NoSchedule}
{{- end }}
{{- if eq .name "frontend" }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels:
        {{- include "kvrelay.selector" .root | nindent 8 }}
        app.kubernetes.io/component: frontend
{{- end }}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: {{ not (empty $rdma) }}
  capabilities:
    drop: [ALL]
    {{- if $rdma }}
    add: [IPC_LOCK]
    {{- end }}
{{- /* KubeRay's own readiness probe wants a Serve proxy, which a worker pod never has. */}}
readinessProbe:
  {{- if eq .name "frontend" }}
  {{- /* Only /-/healthz fails while Serve drains this pod's HAProxy, and only /health while nothing can be generated. */}}
  exec:
    command: [wget, --no-verbose, --no-proxy, --tries=1, --timeout=4, --output-document=/dev/null,
      "http://127.0.0.1:8000/-/healthz", "http://127.0.0.1:8000/health"]
  {{- else }}
  httpGet: {path: /api/healthz, port: 52365}
  {{- end }}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: 3
{{- /* Only Ray's node. The controller restarts a worker far sooner than Kubernetes could. */}}
livenessProbe:
  httpGet: {path: /api/healthz, port: 52365}
  initialDelaySeconds: 60
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 12
{{- end -}}
