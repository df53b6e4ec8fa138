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
# Any frontend, even while /health fails, which is when the metrics and the status page are needed most. It goes through
# the head's HAProxy, since a frontend pod has none before its frontend starts or after it has moved.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-status
  labels: {{- include "kvrelay.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "kvrelay.selector" . | nindent 4 }}
    app.kubernetes.io/component: head
  ports:
    - {name: http, port: {{ $settings.port }}, targetPort: serve}
