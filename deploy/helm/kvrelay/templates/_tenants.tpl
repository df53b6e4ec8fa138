{{- define "kvrelay.hasTenants" -}}
{{- if or .Values.tenants (dig "tenants" "name" "" .Values.secrets) }}true{{ end -}}
{{- end -}}

{{/*
The entry that the frontends mount, if any. The chart's own is mounted even with no tenants, so that the first ones
change no pod. With --reuse-values, a release from before secrets.tenants has no default for it.
*/}}
{{- define "kvrelay.tenantsRef" -}}
{{- if dig "tenants" "name" "" .Values.secrets -}}
name: {{ .Values.secrets.tenants.name | quote }}
key: {{ .Values.secrets.tenants.key | default "tenants.yaml" | quote }}
{{- else if include "kvrelay.hasOwnSecret" . -}}
name: {{ include "kvrelay.ownSecret" . | quote }}
key: tenants.yaml
{{- end -}}
{{- end -}}

{{/* JSON is YAML, and unlike Helm's other ways to print, it keeps 2000000 whole and every key in quotes. */}}
{{- define "kvrelay.tenantsFile" -}}
{{- if and .Values.tenants (kindIs "string" .Values.tenants) -}}
{{ .Values.tenants }}
{{- else -}}
version: 1
tenants:
{{- range $name, $tenant := include "kvrelay.tenants" . | fromJson }}
  {{ toJson $name }}: {{ toJson $tenant }}
{{- else }}
  {{- /* The frontends are told of the first tenants before the kubelet brings them, and need a valid file meanwhile. */}}
  pending: {keys: []}
{{- end }}
{{ end -}}
{{- end -}}

{{/* By name, from either form of the value. One that is set to null has been removed. */}}
{{- define "kvrelay.tenants" -}}
{{- $given := .Values.tenants | default dict -}}
{{- if kindIs "string" $given -}}
  {{- $file := fromYaml $given -}}
  {{- if not (and (eq (toString $file.version) "1") (kindIs "map" $file.tenants) (eq (len $file) 2)) -}}
    {{- fail "tenants is text, so it should be a tenants file: valid YAML with `version: 1` and `tenants:`. Give a file with --set-file." -}}
  {{- end -}}
  {{- if regexMatch `(?m)^[^#\n]*(per[-_]minute|max[-_]concurrent)"?: *[0-9]+\.[0-9]{3}\b` $given -}}
    {{- fail "tenants has a limit with a dot between thousands. Write only its digits." -}}
  {{- end -}}
  {{- $given = $file.tenants -}}
{{- end -}}
{{- $tenants := dict -}}
{{- range $name, $tenant := $given -}}
  {{- if or (kindIs "string" $.Values.tenants) (not (kindIs "invalid" $tenant)) -}}
    {{- $_ := set $tenants $name $tenant -}}
  {{- end -}}
{{- end -}}
{{- toJson $tenants -}}
{{- end -}}

{{/* Takes a value. Not empty if it is meant as no value, or as one that another program fills in. */}}
{{- define "kvrelay.isPlaceholder" -}}
{{- if regexMatch `(?i)^(none|nil|true|false|yes|no|on|off|\$.*|.*\$\{.*|\{\{.*|<.*>|%.*%)$` (toString . | trim) }}true{{ end -}}
{{- end -}}

{{/* By each key's digest, its tenant's `name` and whether it is an `admin`. No message here may quote a key. */}}
{{- define "kvrelay.tenantKeys" -}}
{{- $owners := dict -}}
{{- range $name, $tenant := include "kvrelay.tenants" . | fromJson -}}
  {{- if not (regexMatch "^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$" $name) -}}
    {{- fail "A name in tenants has up to 63 letters, digits, dots, dashes and underscores, and begins with a letter or a digit." -}}
  {{- end -}}
  {{- if or (not (kindIs "map" $tenant)) (kindIs "invalid" $tenant.keys) -}}
    {{- fail (printf "tenants.%s has no keys. Write it as {keys: [KEY]}." $name) -}}
  {{- end -}}
  {{- range kindIs "slice" $tenant.keys | ternary $tenant.keys (list $tenant.keys) -}}
    {{- if include "kvrelay.isPlaceholder" . -}}
      {{- fail (printf "tenants.%s.keys has what looks like no key, or like a variable that was not filled in. For no keys, write []." $name) -}}
    {{- else if kindIs "string" . -}}
      {{- $digest := trim . | sha256sum -}}
      {{- if regexMatch `(?i)^sha[-_]?256\W` (trim .) -}}
        {{- $digest = trim . | lower | trimPrefix "sha256:" -}}
        {{- if or (not (regexMatch "^[0-9a-f]{64}$" $digest)) (eq $digest (sha256sum "")) -}}
          {{- fail (printf "tenants.%s.keys has a bad digest. It needs the 64 hexadecimal digits that `kvrelay key` prints." $name) -}}
        {{- end -}}
      {{- else if not (regexMatch `^[!-+\--~]+$` (trim .)) -}}
        {{- fail (printf "tenants.%s.keys has a bad key. A key is ASCII, with no blanks or commas." $name) -}}
      {{- end -}}
      {{- if ne (dig $digest "name" $name $owners) $name -}}
        {{- fail (printf "tenants.%s has a key of tenants.%s." $name (get $owners $digest).name) -}}
      {{- end -}}
      {{- $_ := set $owners $digest (dict "name" $name "admin" (regexMatch "(?i)^(true|yes|on|1)$" (toString $tenant.admin))) -}}
    {{- else if not (and (kindIs "string" $.Values.tenants) (kindIs "float64" .)) -}}
      {{- /* Helm has already read 0123 as 83, and rounded a long number. A file's text is passed on as it was typed. */ -}}
      {{- fail (printf "tenants.%s.keys has a key that Helm did not read as text. Put it in quotes, or use --set-string." $name) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- toJson $owners -}}
{{- end -}}

{{/* A running frontend would keep its last good file, so a mistake would show only once a new one failed to start. */}}
{{- define "kvrelay.checkTenants" -}}
{{- $settings := include "kvrelay.settings" . | fromJson -}}
{{- $tenants := include "kvrelay.tenants" . | fromJson -}}
{{- if get $settings "tenants-file" -}}
  {{- fail "tenants-file cannot be set: the chart mounts a Secret as that file. Use --set-file tenants=FILE, or name yours in secrets.tenants.name." -}}
{{- end -}}
{{- if and .Values.tenants (dig "tenants" "name" "" .Values.secrets) -}}
  {{- fail "Give tenants or secrets.tenants.name, not both." -}}
{{- end -}}
{{- if and .Values.tenants (not $tenants) -}}
  {{- fail "tenants names no tenant. To serve without any, leave it out." -}}
{{- end -}}
{{- if and (include "kvrelay.hasTenants" .) (get $settings "no-api-key") -}}
  {{- fail "Tenants cannot go with no-api-key or secrets.apiKey.enabled: false. Beside them, the chart's key is the admin's." -}}
{{- end -}}
{{- $_ := include "kvrelay.tenantKeys" . -}}

{{- $limit := list `^0*[1-9][0-9]{0,14}$` "a whole number above 0. Leave it out for no limit" -}}
{{- $rules := dict "requests-per-minute" $limit "tokens-per-minute" $limit "max-concurrent" $limit
      "admin" (list `(?i)^(true|false|yes|no|on|off|0|1)$` "true or false")
      "weight" (list `^[0-9]*\.?[0-9]+$` "a number from 0.001 to 1000000")
      "priority" (list `(?i)^(interactive|standard|batch)$` "interactive, standard or batch")
      "cache-group" (list `^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$` "a name like a tenant's. Leave it out to share no cache") -}}
{{- range $name, $tenant := $tenants -}}
  {{- if hasKey $tenant "adapters" -}}
    {{- $isList := kindIs "slice" $tenant.adapters -}}
    {{- range $isList | ternary $tenant.adapters (list $tenant.adapters) -}}
      {{- if or (not (kindIs "string" .)) (not (trim .)) (include "kvrelay.isPlaceholder" .) (and (not $isList) (contains "," .)) -}}
        {{- fail (printf "tenants.%s.adapters must be a list like [NAME, \"team-*\"]. Write [] for none, or leave it out for all." $name) -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
  {{- range $typed, $value := omit $tenant "keys" "adapters" -}}
    {{- $setting := replace "_" "-" $typed -}}
    {{- if not (hasKey $rules $setting) -}}
      {{- fail (printf "tenants.%s has an unknown setting. It takes keys, adapters, %s." $name (keys $rules | sortAlpha | join ", ")) -}}
    {{- end -}}
    {{- if and (ne $setting $typed) (hasKey $tenant $setting) -}}
      {{- fail (printf "tenants.%s.%s is given twice, with - and with _." $name $setting) -}}
    {{- end -}}
    {{- if not (kindIs "invalid" $value) -}}
      {{- $rule := get $rules $setting -}}
      {{- $inRange := or (ne $setting "weight") (and (ge (float64 $value) 0.001) (le (float64 $value) 1e6)) -}}
      {{- $isMeant := or (ne $setting "cache-group") (not (include "kvrelay.isPlaceholder" $value)) -}}
      {{- if not (and $inRange $isMeant (regexMatch (first $rule) (kindIs "string" $value | ternary $value (toJson $value)))) -}}
        {{- fail (printf "tenants.%s.%s must be %s." $name $setting (last $rule)) -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- end -}}
