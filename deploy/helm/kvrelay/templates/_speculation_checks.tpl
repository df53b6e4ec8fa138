{{/* Takes the settings. */}}
{{- define "kvrelay.checkSpeculation" -}}
{{- $method := get . "speculative-method" | default "auto" -}}
{{- $engine := get . "engine" | default "torch" -}}
{{- $model := get . "speculative-model" -}}
{{- $most := get . "num-speculative-tokens" -}}

{{- if and (eq $engine "sim") (or $model (eq $method "draft")) -}}
  {{- fail "A draft model (speculative-model) is refused with engine: sim, which runs no model. Use speculative-method: ngram." -}}
{{- end -}}
{{- if and (eq $method "draft") (not $model) -}}
  {{- fail "speculative-method: draft needs a draft model. Name one with speculative-model." -}}
{{- end -}}
{{- if and $model (has $method (list "off" "ngram")) -}}
  {{- fail (printf "speculative-model has no effect with speculative-method: %s." $method) -}}
{{- end -}}
{{- if and $most (eq $method "off") -}}
  {{- fail "num-speculative-tokens has no effect with speculative-method: off." -}}
{{- end -}}
{{- if and $most (eq $method "auto") (not $model) (ne $engine "torch") -}}
  {{- fail (printf "num-speculative-tokens has no effect with speculative-method: auto, which is off with engine: %s." $engine) -}}
{{- end -}}
{{- if or $model $most (ne $method "auto") -}}
  {{- range $key := list "vllm-args" "prefill-vllm-args" "decode-vllm-args" -}}
    {{- $args := regexReplaceAll `(?m)^[ \t]*#.*$` (get $ $key | toString) "" -}}
    {{- if regexMatch `(^|[\s\[])(--speculative[-_]config|--spec[-_]\w+|-sc)\b` $args -}}
      {{- fail (printf "%s sets vLLM's own speculation. Give that or speculative-method, speculative-model and num-speculative-tokens, not both." $key) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- end -}}
