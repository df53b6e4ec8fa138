{{/* Templates can return only text, so those that compute something return JSON. */}}

{{/* The keys of serve's config file among the values, spelt with dashes, over the chart's defaults. */}}
{{- define "kvrelay.settings" -}}
{{- $given := dict -}}
{{- $rest := omit .Values "global" "image" "topology" "gpuResource" "rdma" "pods" "modelCache" "kvDisk" "adapters"
      "secrets" "service" "ingress" "networkPolicy" "disruptionBudget" "monitoring" "ray" "allow-downtime" "tenants" -}}
{{- range $key, $value := $rest -}}
  {{- $name := replace "_" "-" $key -}}
  {{- if hasKey $given $name -}}
    {{- fail (printf "%s is given twice, with - and with _." $name) -}}
  {{- end -}}
  {{- if not (kindIs "invalid" $value) -}}
    {{- $_ := set $given $name $value -}}
  {{- end -}}
{{- end -}}
{{- $settings := dict "name" "kvrelay" "port" 8000 "prefill" 1 "decode" 1 "frontends" 2 "log-format" "json"
      "placement-timeout-s" 1800 "drain-timeout-s" 30 -}}
{{- range $name, $value := $given -}}
  {{- $_ := set $settings $name $value -}}
{{- end -}}
{{- /* The controller starts before any GPU has joined, and must not conclude that there are none. */ -}}
{{- if and (ne (get $settings "engine") "sim") (ne (get $settings "device") "cpu") -}}
  {{- $_ := set $settings "device" "cuda" -}}
{{- end -}}
{{- if eq (get $settings "engine") "vllm" -}}
  {{- $_ := set $settings "vllm-python" (get $settings "vllm-python" | default "/usr/bin/python3") -}}
{{- end -}}
{{- /* YAML reads a bare off as false, and the schema lets no other boolean in. */ -}}
{{- if kindIs "bool" (get $settings "speculative-method") -}}
  {{- $_ := set $settings "speculative-method" "off" -}}
{{- end -}}
{{- if (.Values.kvDisk | default dict).volume -}}
  {{- $_ := set $settings "kv-disk-dir" (get $settings "kv-disk-dir" | default "/kv-cache") -}}
{{- end -}}
{{- /* An adapter that is set to null has been removed. */ -}}
{{- if kindIs "map" (get $settings "lora-modules") -}}
  {{- $adapters := dict -}}
  {{- range $name, $source := get $settings "lora-modules" -}}
    {{- if not (kindIs "invalid" $source) }}{{ $_ := set $adapters $name $source }}{{ end -}}
  {{- end -}}
  {{- $_ := set $settings "lora-modules" $adapters -}}
{{- end -}}
{{- /* Two ways to say one thing. Told neither, kvrelay would make a key of its own. */ -}}
{{- if not .Values.secrets.apiKey.enabled -}}
  {{- $_ := set $settings "no-api-key" true -}}
{{- end -}}
{{- toJson $settings -}}
{{- end -}}

{{/* Takes the settings. Gives the devices in one worker of each role, and in both pools at the start. */}}
{{- define "kvrelay.devices" -}}
{{- $prefill := (include "kvrelay.workerSize" (dict "settings" . "role" "prefill") | fromJson).devices -}}
{{- $decode := (include "kvrelay.workerSize" (dict "settings" . "role" "decode") | fromJson).devices -}}
{{- dict "prefill" $prefill "decode" $decode "total" (add (mul .prefill $prefill) (mul .decode $decode)) | toJson -}}
{{- end -}}

{{/* Takes `settings` and a `role`. Gives a worker's `devices`, and those of one of its data-parallel ranks. */}}
{{- define "kvrelay.workerSize" -}}
{{- $tensor := get .settings (print .role "-tensor-parallel-size") | default (get .settings "tensor-parallel-size") | default 1 -}}
{{- $sizes := dict "dp" 1 "pp" 1 "pcp" 1 -}}
{{- range $key := list "vllm-args" (print .role "-vllm-args") -}}
  {{- with get $.settings $key -}}
    {{- $sizes = include "kvrelay.vllmSizes" (dict "key" $key "args" .) | fromJson | mergeOverwrite $sizes -}}
  {{- end -}}
{{- end -}}
{{- $rank := mul $tensor $sizes.pp $sizes.pcp -}}
{{- dict "devices" (mul $rank $sizes.dp) "rank" $rank | toJson -}}
{{- end -}}

{{/* Takes vLLM's `args`, as text or a list, and their `key`. Gives the parallel sizes in it, as kvrelay reads them. */}}
{{- define "kvrelay.vllmSizes" -}}
{{- $names := dict "data-parallel-size" "dp" "pipeline-parallel-size" "pp" "prefill-context-parallel-size" "pcp"
      "dp" "dp" "pp" "pp" "pcp" "pcp" -}}
{{- $shellWord := `(?s)(?:[^\s'"\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")+` -}}
{{- $text := "" -}}
{{- if kindIs "slice" .args -}}
  {{- range $item := toStrings .args -}}
    {{- $text = print $text " " (ternary $item (toJson $item) (regexMatch `^-[\w.+-]+\s` $item)) -}}
  {{- end -}}
{{- else -}}
  {{- /* Comment lines, and backslashes that continue a line. */ -}}
  {{- $text = regexReplaceAll `(?m)^[ \t]*#.*$|\\\r?\n|(^|\s)\\(\s|$)` .args " " -}}
{{- end -}}
{{- if regexReplaceAll $shellWord $text "" | trim -}}
  {{- fail (printf "%s has a quotation mark that is not closed, or ends in a backslash." .key) -}}
{{- end -}}
{{- $words := list -}}
{{- range regexFindAll $shellWord $text -1 -}}
  {{- $word := regexReplaceAll `['"\\]` . "" -}}
  {{- $words = concat $words (regexSplit "=" $word (ternary 2 1 (hasPrefix "-" $word))) -}}
{{- end -}}
{{- $sizes := dict -}}
{{- range $at, $word := $words -}}
  {{- with and (hasPrefix "-" $word) (trimAll "-" $word | replace "_" "-" | get $names) -}}
    {{- $size := index (append $words "") (add1 $at) -}}
    {{- if not (regexMatch "^[1-9][0-9]{0,3}$" $size) -}}
      {{- fail (printf "%s in %s needs a whole number from 1 to 9999, and has %q." $word $.key $size) -}}
    {{- end -}}
    {{- $_ := set $sizes . (atoi $size) -}}
  {{- end -}}
{{- end -}}
{{- toJson $sizes -}}
{{- end -}}

{{/*
The groups beside the head: the devices in each pod, the pods at the start, and the fewest that the planner leaves.
`devices` must never depend on a pool's size, or resizing would change the pods and so start a second cluster.
*/}}
{{- define "kvrelay.groups" -}}
{{- $settings := include "kvrelay.settings" . | fromJson -}}
{{- $each := include "kvrelay.devices" $settings | fromJson -}}
{{- $least := dict "prefill" $settings.prefill "decode" $settings.decode -}}
{{- if $settings.planner -}}
  {{- $least = dict "prefill" (get $settings "min-prefill" | default 0) "decode" (get $settings "min-decode" | default 1) -}}
{{- end -}}
{{- $pools := list -}}
{{- if eq .Values.topology "shared" -}}
  {{- $fewest := get $settings "min-devices" | default $each.total -}}
  {{- $pools = append $pools (dict "name" "shared" "devices" (add $each.prefill $each.decode) "start" $each.total "fewest" $fewest) -}}
{{- else -}}
  {{- range $role := list "prefill" "decode" -}}
    {{- $size := get $each $role -}}
    {{- $pools = append $pools (dict "name" $role "devices" $size "start" (mul $size (get $settings $role)) "fewest" (mul $size (get $least $role))) -}}
  {{- end -}}
{{- end -}}
{{- $groups := list (dict "name" "frontend" "devices" 0 "pods" $settings.frontends "fewest" $settings.frontends) -}}
{{- range $pools -}}
  {{- $devices := dig .name "devices" .devices $.Values.pods -}}
  {{- $pods := divf .start $devices | ceil -}}
  {{- $groups = append $groups (dict "name" .name "devices" $devices "pods" $pods "fewest" (divf .fewest $devices | ceil)) -}}
{{- end -}}
{{- toJson $groups -}}
{{- end -}}

{{/* What `serve deploy` takes. It is readable by whoever can read the RayService, so it holds no secret. */}}
{{- define "kvrelay.serveConfig" -}}
{{- $settings := include "kvrelay.settings" . | fromJson -}}
{{- $args := omit $settings "host" "port" "api-key" -}}
{{- if not (get $settings "no-api-key") -}}
  {{- $_ := set $args "api-key-file" "/run/secrets/kvrelay/api-keys" -}}
{{- end -}}
{{- if include "kvrelay.hasTenants" . -}}
  {{- $_ := set $args "tenants-file" "/run/secrets/kvrelay-tenants/tenants.yaml" -}}
{{- end -}}
{{- if get .Values "allow-downtime" -}}
  {{- $_ := set $args "allow-downtime" true -}}
{{- end -}}
{{- $_ := set $args "frontend-labels" (dict "kvrelay/group" "frontend") -}}
{{- range $role := list "prefill" "decode" -}}
  {{- $group := ternary "shared" $role (eq $.Values.topology "shared") -}}
  {{- $_ := set $args (print $role "-labels") (dict "kvrelay/group" $group) -}}
  {{- if ne (get $settings "device") "cuda" -}}
    {{- /* With no GPU to count, this is what keeps all the workers from landing in one pod. */ -}}
    {{- $_ := set $args (print $role "-resources") (dict "kvrelay-device" 1) -}}
  {{- end -}}
{{- end -}}
proxy_location: EveryNode
http_options:
  host: 0.0.0.0
  port: 8000
  keep_alive_timeout_s: 620
logging_config:
  encoding: {{ get $settings "log-format" | upper }}
  enable_access_log: false
applications:
  - name: {{ $settings.name | quote }}
    import_path: kvrelay.deploy.serve_app:build
    route_prefix: /
    args: {{- toYaml $args | nindent 6 }}
    deployments:
      - name: Frontend
        max_replicas_per_node: 1
{{- end -}}

{{- define "kvrelay.selector" -}}
app.kubernetes.io/part-of: kvrelay
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* Not for pods: KubeRay finds the head by its own app.kubernetes.io/name, and a version would replace the cluster. */}}
{{- define "kvrelay.labels" -}}
{{ include "kvrelay.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "kvrelay.ownSecret" -}}
{{ .Release.Name }}-generated
{{- end -}}

{{/* Empty if the user's Secrets hold everything. */}}
{{- define "kvrelay.hasOwnSecret" -}}
{{- if or .Values.tenants (not .Values.secrets.rayToken.name) (not .Values.secrets.apiKey.name) }}true{{ end -}}
{{- end -}}

{{/* The entry that the frontends read. In the chart's own Secret it is a JSON list, even of one key. */}}
{{- define "kvrelay.apiKeysRef" -}}
{{- $ref := include "kvrelay.apiKeyRef" . | fromYaml -}}
{{- if not .Values.secrets.apiKey.name -}}
  {{- $_ := set $ref "key" "api-keys" -}}
{{- end -}}
{{- toYaml $ref -}}
{{- end -}}

{{- define "kvrelay.apiKeyRef" -}}
{{- with .Values.secrets.apiKey -}}
name: {{ .name | default (include "kvrelay.ownSecret" $) | quote }}
key: {{ ternary .key "api-key" (not (empty .name)) | quote }}
{{- end -}}
{{- end -}}
