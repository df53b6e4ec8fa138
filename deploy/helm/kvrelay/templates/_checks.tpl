{{/* What values.schema.json cannot say, or cannot explain. Left to the cluster, each would fail minutes later. */}}
{{- define "kvrelay.check" -}}
{{- $settings := include "kvrelay.settings" . | fromJson -}}
{{- $each := include "kvrelay.devices" $settings | fromJson -}}

{{- if not $settings.model -}}
  {{- fail "No model was given. Add --set model=NAME, with a hub name or a folder that every pod has." -}}
{{- end -}}
{{- if not (regexMatch "^[a-z][a-z0-9-]{0,46}$" .Release.Name) -}}
  {{- fail "KubeRay needs a release name of at most 47 letters, digits and dashes, with a letter first." -}}
{{- end -}}

{{- range $key := list "ray-address" "prefill-labels" "decode-labels" "frontend-labels" "prefill-resources" "decode-resources" -}}
  {{- if get $settings $key -}}
    {{- fail (printf "%s cannot be set: the chart makes the Ray cluster and places each role. Use `pods` to choose nodes." $key) -}}
  {{- end -}}
{{- end -}}
{{- if ne (get $settings "host" | default "0.0.0.0") "0.0.0.0" -}}
  {{- fail "host can only be 0.0.0.0 in a pod. Use `service` and `networkPolicy` to choose who reaches it." -}}
{{- end -}}
{{- if not $settings.port -}}
  {{- fail "port is the Service's port, and cannot be 0." -}}
{{- end -}}

{{- $vllm := eq (get $settings "engine") "vllm" -}}
{{- range $key := list "vllm-python" "vllm-args" "prefill-vllm-args" "decode-vllm-args" -}}
  {{- if and (get $settings $key) (not $vllm) -}}
    {{- fail (printf "%s has no effect without engine: vllm." $key) -}}
  {{- end -}}
{{- end -}}

{{- if $vllm -}}
  {{- if eq (get $settings "transfer") "tcp" -}}
    {{- fail "transfer: tcp is refused with engine: vllm, whose KV blocks move through NIXL." -}}
  {{- end -}}
  {{- range $key := list "require-fast-transfer" "fast-transfer-gb-per-s" -}}
    {{- if get $settings $key -}}
      {{- fail (printf "%s is refused with engine: vllm, since kvrelay does not measure the links that vLLM uses." $key) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{- $key := .Values.secrets.apiKey -}}
{{- if get $settings "api-key-file" -}}
  {{- fail "api-key-file cannot be set: the chart mounts a Secret as that file. Name yours in secrets.apiKey.name." -}}
{{- end -}}
{{- if and (get $settings "api-key") $key.name -}}
  {{- fail "Give api-key or secrets.apiKey.name, not both." -}}
{{- end -}}
{{- if and (not $key.enabled) (or (get $settings "api-key") $key.name) -}}
  {{- fail "An API key is given, but secrets.apiKey.enabled is false." -}}
{{- end -}}
{{- if and (get $settings "no-api-key") (or (get $settings "api-key") $key.name) -}}
  {{- fail "Give no-api-key, or a key in api-key or secrets.apiKey.name, not both." -}}
{{- end -}}
{{- if and $key.scrapeKey (not $key.name) -}}
  {{- fail "secrets.apiKey.scrapeKey has no effect without secrets.apiKey.name." -}}
{{- end -}}
{{- if and .Values.modelCache.volume .Values.modelCache.size -}}
  {{- fail "Give modelCache.size or modelCache.volume, not both." -}}
{{- end -}}
{{- if and .Values.modelCache.storageClassName (not .Values.modelCache.size) -}}
  {{- fail "modelCache.storageClassName has no effect without modelCache.size." -}}
{{- end -}}

{{- $shared := eq .Values.topology "shared" -}}
{{- range $unused := ternary (list "prefill" "decode") (list "shared") $shared -}}
  {{- if get $.Values.pods $unused -}}
    {{- fail (printf "pods.%s has no effect with topology: %s." $unused $.Values.topology) -}}
  {{- end -}}
{{- end -}}
{{- range $group := include "kvrelay.groups" . | fromJsonArray | rest -}}
  {{- range $role := ternary (list "prefill" "decode") (list $group.name) $shared -}}
    {{- $size := get $each $role -}}
    {{- $spans := lt (int $group.devices) (int $size) -}}
    {{- if and $shared $spans -}}
      {{- fail (printf "pods.shared.devices is %v, and a %s worker needs %v." $group.devices $role $size) -}}
    {{- end -}}
    {{- if and (not $shared) (mod (max $size $group.devices) (min $size $group.devices)) -}}
      {{- fail (printf "pods.%s.devices is %v, which leaves devices idle with workers of %v." $role $group.devices $size) -}}
    {{- end -}}
    {{- $rank := (include "kvrelay.workerSize" (dict "settings" $settings "role" $role) | fromJson).rank -}}
    {{- if and $spans (mod (max $rank $group.devices) (min $rank $group.devices)) -}}
      {{- fail (printf "pods.%s.devices is %v, which splits data-parallel ranks of %v devices unevenly." $role $group.devices $rank) -}}
    {{- end -}}
  {{- end -}}
  {{- if and $vllm (gt (int $group.devices) 8) (not (dig $group.name "devices" 0 $.Values.pods)) -}}
    {{- fail (printf "Each %s pod would ask for %v devices, which few nodes have. Set pods.%s.devices to those of one node." $group.name $group.devices $group.name) -}}
  {{- end -}}
{{- end -}}
{{- range $name, $pod := .Values.pods -}}
  {{- range $variable, $_ := $pod.env -}}
    {{- if hasPrefix "KVRELAY_" $variable -}}
      {{- fail (printf "pods.%s.env.%s would change a setting behind the chart's back. Give it as a value." $name $variable) -}}
    {{- end -}}
  {{- end -}}
  {{- range $pod.resources -}}
    {{- if hasKey . $.Values.gpuResource -}}
      {{- fail (printf "pods.%s.resources cannot hold %s. Use `devices`." $name $.Values.gpuResource) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{- with get $settings "otlp-traces-endpoint" -}}
  {{- if contains "@" . -}}
    {{- fail "otlp-traces-endpoint cannot hold a password, as whoever reads the RayService would see it. Take OTEL_EXPORTER_OTLP_HEADERS from a Secret, in pods.frontend.env." -}}
  {{- end -}}
  {{- $host := `([\w.-]+|\[[0-9a-f:.]+\])` -}}
  {{- if not (regexMatch (printf `(?i)^((https?|grpcs?)://%s(:\d+)?|%s:\d+)([/?]\S*)?$` $host $host) (trim .)) -}}
    {{- fail "otlp-traces-endpoint should look like http://HOST:4318 or grpc://HOST:4317." -}}
  {{- end -}}
{{- end -}}

{{- include "kvrelay.checkTenants" . -}}
{{- include "kvrelay.checkTiers" . -}}
{{- include "kvrelay.checkAdapters" . -}}
{{- include "kvrelay.checkSpeculation" $settings -}}

{{- if $settings.planner -}}
  {{- $fewest := get $settings "min-devices" | default $each.total | int -}}
  {{- $most := get $settings "max-devices" | default $each.total | int -}}
  {{- if or (lt (int $each.total) $fewest) (gt (int $each.total) $most) -}}
    {{- fail (printf "The pools start with %v device(s), which is not between min-devices %d and max-devices %d." $each.total $fewest $most) -}}
  {{- end -}}
  {{- range $role := list "prefill" "decode" -}}
    {{- if lt (get $settings $role | int) (get $settings (print "min-" $role) | int) -}}
      {{- fail (printf "%s is less than min-%s." $role $role) -}}
    {{- end -}}
  {{- end -}}
{{- else -}}
  {{- range $key := list "ttft-target-ms" "itl-target-ms" "min-prefill" "min-decode" "min-devices" "max-devices" -}}
    {{- if hasKey $settings $key -}}
      {{- fail (printf "%s has no effect without planner: true." $key) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- end -}}
