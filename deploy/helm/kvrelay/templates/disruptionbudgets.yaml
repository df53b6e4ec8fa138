{{- with .Values.disruptionBudget }}
{{- if .enabled }}
{{- /* A RayCluster has no scale subresource, so Kubernetes can work with no budget but a whole minAvailable. */}}
{{- $floors := dict "head" (ternary 1 0 .protectHead) }}
{{- range include "kvrelay.groups" $ | fromJsonArray }}
  {{- $_ := set $floors .name (sub .fewest $.Values.disruptionBudget.maxUnavailable) }}
{{- end }}
{{- range $group, $floor := $floors }}
{{- if gt (int $floor) 0 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $.Release.Name }}-{{ $group }}
  labels: {{- include "kvrelay.labels" $ | nindent 4 }}
spec:
  minAvailable: {{ $floor }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "kvrelay.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $group }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
