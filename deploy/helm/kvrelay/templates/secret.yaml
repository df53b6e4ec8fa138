{{- $settings := include "kvrelay.settings" . | fromJson -}}
{{- $name := include "kvrelay.ownSecret" . -}}
{{- $ownToken := not .Values.secrets.rayToken.name -}}
{{- $ownKey := not (or (get $settings "no-api-key") .Values.secrets.apiKey.name) -}}
{{- /* Running pods hold the old values, so an upgrade keeps them. */ -}}
{{- $old := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict -}}
{{- if or $ownToken $ownKey }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "kvrelay.labels" . | nindent 4 }}
data:
  {{- if $ownToken }}
  auth_token: {{ $old.auth_token | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
  {{- if $ownKey }}
  {{- $key := get $settings "api-key" }}
  {{- if kindIs "slice" $key }}
  api-keys: {{ toJson $key | b64enc | quote }}
  {{- /* Prometheus sends the whole of an entry. */}}
  {{- $key = first $key }}
  {{- end }}
  api-key: {{ $key | b64enc | default (get $old "api-key") | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
{{- end }}
