{{- $settings := include "kvrelay.settings" . | fromJson -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "kvrelay.labels" . | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "kvrelay.selector" . | nindent 4 }}
    app.kubernetes.io/component: frontend
  ports:
    - {name: http, port: {{ $settings.port }}, targetPort: serve}
---
# The frontends even while /health fails, which is when the metrics and the status page are needed most.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-status
  labels: {{- include "kvrelay.labels" . | nindent 4 }}
spec:
  publishNotReadyAddresses: true
  selector:
    {{- include "kvrelay.selector" . | nindent 4 }}
    app.kubernetes.io/component: frontend
  ports:
    - {name: http, port: {{ $settings.port }}, targetPort: serve}
