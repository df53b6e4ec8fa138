{{- if .Values.networkPolicy.enabled }}
# NIXL's ports have no authentication, and they, Ray's and the frontends' own are chosen at run time.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-internal
  labels: {{- include "kvrelay.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "kvrelay.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "kvrelay.selector" . | nindent 14 }}
{{- $api := dict "port" 8000 "from" .Values.networkPolicy.clients }}
{{- $ray := dict "port" 8265 "from" .Values.networkPolicy.operator }}
{{- range $group, $doors := dict "frontend" (list $api) "head" (list $api $ray) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $.Release.Name }}-{{ $group }}
  labels: {{- include "kvrelay.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "kvrelay.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $group }}
  policyTypes: [Ingress]
  ingress:
    {{- range $doors }}
    - ports:
        - port: {{ .port }}
      {{- with .from }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}
