{{/* Puts each adapter of .value, in any form that kvrelay reads, into the mapping .found. */}}
{{- define "kvrelay.findAdapters" -}}
{{- $value := .value -}}
{{- if and (kindIs "string" $value) (regexMatch `^\s*[{\[]` (toString $value)) -}}
  {{- $parsed := printf `{"value": %s}` $value | fromJson -}}
  {{- if $parsed.Error }}{{ fail "lora-modules is not valid JSON." }}{{ end -}}
  {{- $value = $parsed.value -}}
{{- end -}}
{{- if kindIs "slice" $value -}}
  {{- range $value }}{{ include "kvrelay.findAdapters" (dict "value" . "found" $.found) }}{{ end -}}
{{- else if kindIs "map" $value -}}
  {{- range $name, $source := hasKey $value "path" | ternary (dict (toString $value.name) $value.path) $value -}}
    {{- $_ := set $.found $name $source -}}
  {{- end -}}
{{- else if $value -}}
  {{- /* A comma or a blank ends a path only if another name follows. */ -}}
  {{- $lines := regexReplaceAll `\s*,\s*([^,=]*=|$)|\s+([^\s,=/]+=)` (toString $value | trim) "\n${1}${2}" -}}
  {{- range splitList "\n" $lines | compact -}}
    {{- $pair := splitn "=" 2 . -}}
    {{- $_ := set $.found (trim $pair._0) ($pair._1 | default "" | trim) -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* As kvrelay checks the settings of adapters and images. */}}
{{- define "kvrelay.checkAdapters" -}}
{{- $settings := include "kvrelay.settings" . | fromJson -}}
{{- $adapters := dict -}}
{{- include "kvrelay.findAdapters" (dict "value" (get $settings "lora-modules") "found" $adapters) -}}
{{- if and (get $settings "max-lora-rank") (not (or $adapters (get $settings "max-loras"))) -}}
  {{- fail "max-lora-rank has no effect without lora-modules or max-loras." -}}
{{- end -}}

{{- $names := list (get $settings "served-model-name" | default $settings.model) (get $settings "model-aliases") -}}
{{- $taken := list -}}
{{- range $names -}}
  {{- $taken = concat $taken (kindIs "slice" . | ternary . (regexSplit `\s*,\s*` (toString .) -1)) -}}
{{- end -}}
{{- range $name, $source := $adapters -}}
  {{- if has $name $taken -}}
    {{- fail (printf "lora-modules.%s has a name of the base model. Give the adapter another." $name) -}}
  {{- end -}}
  {{- if not (and (kindIs "string" $source) $source) -}}
    {{- fail (printf "lora-modules.%s needs a folder or a hub name. With --set, write a dot in its name as \\." $name) -}}
  {{- end -}}
  {{- if regexMatch `^[.~]` $source -}}
    {{- fail (printf "lora-modules.%s must be a hub name, or an absolute path in a pod." $name) -}}
  {{- end -}}
  {{- if hasPrefix "/adapters/" (print (clean $source) "/") -}}
    {{- range concat (list (dict "name" "head" "devices" 0)) (include "kvrelay.groups" $ | fromJsonArray | rest) -}}
      {{- $isMounted := false -}}
      {{- range (include "kvrelay.podValues" (dict "root" $ "name" .name "devices" .devices) | fromJson).volumeMounts -}}
        {{- $isMounted = or $isMounted (hasPrefix (print (clean .mountPath) "/") (print (clean $source) "/")) -}}
      {{- end -}}
      {{- if not $isMounted -}}
        {{- fail (printf "lora-modules.%s is in /adapters, where the %s pods have no volume. Give one in adapters.volume." $name .name) -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- if hasKey ((.Values.adapters | default dict).volume | default dict) "emptyDir" -}}
  {{- fail "adapters.volume cannot be an emptyDir, since the head and the worker pods must see the same files." -}}
{{- end -}}

{{- if regexMatch `image\W+(count\W+)?0\b` (get $settings "limit-mm-per-prompt" | toJson) -}}
  {{- range $key := list "max-image-pixels" "image-cache-tokens" "allowed-media-domains" -}}
    {{- if get $settings $key -}}
      {{- fail (printf "%s has no effect with limit-mm-per-prompt: {image: 0}." $key) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- if and (get $settings "image-cache-tokens") (eq (get $settings "engine") "vllm") -}}
  {{- fail "image-cache-tokens is refused with engine: vllm, which sizes its own cache of embeddings." -}}
{{- end -}}
{{- end -}}
