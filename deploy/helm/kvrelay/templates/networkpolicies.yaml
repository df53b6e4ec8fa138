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
{{- range $door := list (list "frontend" 8000 .Values.networkPolicy.clients) (list "head" 8265 .Values.networkPolicy.operator) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $.Release.Name }}-{{ first $door }}
  labels: {{- include "kvrelay.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "kvrelay.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ first $door }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: {{ index $door 1 }}
      {{- with last $door }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
{{- end }}
