{{- $settings := include "kvrelay.settings" . | fromJson -}}
{{- $labels := include "kvrelay.labels" . | fromYaml -}}
{{- with .Values.monitoring }}
{{- if .scrape }}
---
# One target. Any frontend answers for the whole cluster, so a monitor that scraped each pod would multiply every sum.
apiVersion: monitoring.coreos.com/v1alpha1
kind: ScrapeConfig
metadata:
  name: {{ $.Release.Name | quote }}
  labels: {{- merge dict $labels .labels | toYaml | nindent 4 }}
spec:
  scrapeInterval: {{ .interval }}
  metricsPath: /metrics
  staticConfigs:
    - targets: [{{ printf "%s-status.%s.svc:%v" $.Release.Name $.Release.Namespace $settings.port | quote }}]
      labels:
        job: {{ $.Release.Name | quote }}
        namespace: {{ $.Release.Namespace | quote }}
  {{- if not (get $settings "no-api-key") }}
  authorization:
    type: Bearer
    {{- $ref := include "kvrelay.apiKeyRef" $ | fromYaml }}
    credentials: {{- set $ref "key" ($.Values.secrets.apiKey.scrapeKey | default $ref.key) | toYaml | nindent 6 }}
  {{- end }}
{{- end }}
{{- if .alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $.Release.Name | quote }}
  labels: {{- merge dict $labels .labels | toYaml | nindent 4 }}
spec: {{- $.Files.Get "files/alerts.yaml" | required "files/alerts.yaml is missing." | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if .dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $.Release.Name }}-dashboard
  labels: {{- merge dict $labels .dashboardLabels | toYaml | nindent 4 }}
data:
  kvrelay.json: {{ $.Files.Get "files/dashboard.json" | required "files/dashboard.json is missing." | toJson }}
{{- end }}
{{- end }}
