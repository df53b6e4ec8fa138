{{- include "kvrelay.check" . -}}
{{- $settings := include "kvrelay.settings" . | fromJson -}}
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "kvrelay.labels" . | nindent 4 }}
spec:
  suspend: {{ .Values.ray.suspend }}
  excludeHeadPodFromServeSvc: true
  # KubeRay always makes this Service, of every ready pod, including those with no frontend. Clients use the chart's.
  serveService:
    metadata:
      name: {{ .Release.Name }}-ray-pods
    spec:
      clusterIP: None
  serveConfigV2: |
    {{- include "kvrelay.serveConfig" . | nindent 4 }}
  # Any change below, but to a count of replicas, makes KubeRay start a second cluster.
  rayClusterConfig:
    rayVersion: {{ .Values.ray.version | quote }}
    authOptions:
      mode: token
      secretName: {{ .Values.secrets.rayToken.name | default (include "kvrelay.ownSecret" .) | quote }}
    {{- with .Values.ray.gcsFaultTolerance }}
    gcsFaultToleranceOptions: {{- toYaml . | nindent 6 }}
    {{- end }}
    # KubeRay does not pass new counts or bounds to a running cluster. So the bounds are wide, and pods follow the
    # workers that kvrelay asks Ray for.
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: {{ .Values.ray.idleTimeoutSeconds | int }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      args:
        - {{ .Files.Get "files/autoscaler.sh" | required "files/autoscaler.sh is missing." | toJson }}
      env:
        - name: MEMORY_LIMIT_KIB
          valueFrom:
            resourceFieldRef: {resource: limits.memory, divisor: 1Ki}
      resources:
        {{- /* With --reuse-values, a release from before this value has no default for it. */}}
        {{- $memory := .Values.ray.autoscalerMemory | default "1Gi" }}
        requests: {cpu: 500m, memory: {{ quote $memory }}}
        limits: {memory: {{ quote $memory }}}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
    headGroupSpec:
      {{- if .Values.ray.gcsFaultTolerance }}
      # KubeRay's own is headless, and Ray's processes are slow to find a new head by its name. Serve would then give
      # up on the frontends. With a Service that is spelt out, the head keeps one address.
      headService:
        spec:
          publishNotReadyAddresses: true
      {{- end }}
      rayStartParams:
        num-cpus: "0"
        num-gpus: "0"
        object-store-memory: "268435456"
      template: {{- include "kvrelay.pod" (dict "root" . "name" "head" "devices" 0) | nindent 8 }}
    workerGroupSpecs:
      {{- range include "kvrelay.groups" . | fromJsonArray }}
      - groupName: {{ .name }}
        replicas: {{ .pods }}
        minReplicas: 0
        maxReplicas: 1024
        labels:
          kvrelay/group: {{ .name }}
        rayStartParams:
          {{- $gpus := eq (get $settings "device") "cuda" }}
          num-gpus: {{ ternary .devices 0 $gpus | quote }}
          {{- if and .devices (not $gpus) }}
          resources: {{ dict "kvrelay-device" .devices | toJson | squote | quote }}
          {{- end }}
          object-store-memory: "268435456"
        template: {{- include "kvrelay.pod" (dict "root" $ "name" .name "devices" .devices) | nindent 10 }}
      {{- end }}
