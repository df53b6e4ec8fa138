{{- $settings := include "kvrelay.settings" . | fromJson -}}
{{- $name := include "kvrelay.ownSecret" . -}}
{{- $ownToken := not .Values.secrets.rayToken.name -}}
{{- $ownKey := not .Values.secrets.apiKey.name -}}
{{- /* Pods and clients hold the old values, so an upgrade keeps them. */ -}}
{{- $old := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict -}}
{{- if include "kvrelay.hasOwnSecret" . }}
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
  {{- $keys := get $settings "api-key" | default (get $old "api-key" | b64dec) | default (randAlphaNum 48) }}
  {{- if kindIs "string" $keys }}
  {{- /* As on the command line, one value may be a JSON list. */}}
  {{- $listed := fromJson (printf "{\"keys\": %s}" $keys) }}
  {{- $keys = kindIs "slice" $listed.keys | ternary $listed.keys (list $keys) }}
  {{- end }}
  {{- range $keys | default (list "") }}
  {{- if not (and (kindIs "string" .) (trim (toString .))) }}
  {{- fail "api-key should be a key or a list of them, and each key some text that is not blank." }}
  {{- end }}
  {{- end }}
  api-keys: {{ toJson $keys | b64enc | quote }}
  {{- /* For people, and for Prometheus, which sends the whole of an entry. */}}
  api-key: {{ first $keys | b64enc | quote }}
  {{- $owner := get (include "kvrelay.tenantKeys" . | fromJson) (first $keys | sha256sum) }}
  {{- if and .Values.monitoring.scrape $owner (not $owner.admin) }}
  {{- fail (printf "Prometheus would get 403: it sends the first api-key, which is also a key of the tenant %s. Put a new key first in api-key." $owner.name) }}
  {{- end }}
  {{- end }}
  tenants.yaml: {{ include "kvrelay.tenantsFile" . | b64enc | quote }}
{{- end }}
