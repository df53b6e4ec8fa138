{{/* The settings of the KV cache's host and disk tiers, against each other and against the worker pods. */}}
{{- define "kvrelay.checkTiers" -}}
{{- $settings := include "kvrelay.settings" . | fromJson -}}
{{- /* With --reuse-values, a release from before this section has no default for it. */ -}}
{{- $volume := (.Values.kvDisk | default dict).volume | default dict -}}
{{- $folder := get $settings "kv-disk-dir" -}}
{{- $hostGb := get $settings "kv-host-gb" | float64 -}}
{{- $engine := get $settings "engine" -}}

{{- $advice := dict "sim" "Its blocks have no bytes, so it takes only kv-host-blocks."
      "vllm" "For vLLM's own offloading, give disagg: never, and --kv-offloading-size in vllm-args." -}}
{{- range $key, $given := dict (ternary "kv-disk-dir" "kvDisk.volume" (empty $volume)) $folder "kv-host-gb" $hostGb
      "kv-host-blocks" (and (eq $engine "vllm") (get $settings "kv-host-blocks")) -}}
  {{- if and $given (hasKey $advice $engine) -}}
    {{- fail (printf "%s is refused with engine: %s. %s" $key $engine (get $advice $engine)) -}}
  {{- end -}}
{{- end -}}
{{- if and (hasKey $settings "kv-host-gb") (hasKey $settings "kv-host-blocks") -}}
  {{- fail "kv-host-gb and kv-host-blocks each size the host tier. Give one of them." -}}
{{- end -}}
{{- if and (hasKey $settings "kv-disk-gb") (not $folder) -}}
  {{- fail "kv-disk-gb has no effect without kvDisk.volume or kv-disk-dir." -}}
{{- end -}}
{{- if and $folder (or (not (isAbs $folder)) (eq (clean $folder) "/")) -}}
  {{- fail "kv-disk-dir must be an absolute path in a pod, and not the root." -}}
{{- end -}}

{{- $each := include "kvrelay.devices" $settings | fromJson -}}
{{- range $group := include "kvrelay.groups" . | fromJsonArray | rest -}}
  {{- $place := dict "root" $ "name" $group.name "devices" $group.devices -}}
  {{- /* The workers that one pod holds at the least, when it has all that it can. A fraction, if one spans pods. */ -}}
  {{- $roles := ternary (list "prefill" "decode") (list $group.name) (eq $group.name "shared") -}}
  {{- $size := 1 -}}
  {{- $count := 0 -}}
  {{- range $roles -}}
    {{- $size = max $size (get $each .) -}}
    {{- $count = add $count (get $settings .) -}}
  {{- end -}}
  {{- $workers := minf (divf $group.devices $size) (max 1 $count) -}}
  {{- if gt $workers 1.0 -}}
    {{- $workers = floor $workers -}}
  {{- end -}}

  {{- $limit := (include "kvrelay.podValues" $place | fromJson).resources.limits.memory -}}
  {{- $limitGb := include "kvrelay.gigabytes" $limit | float64 -}}
  {{- if and $limitGb (ge (mulf $hostGb $workers) $limitGb) -}}
    {{- fail (printf "kv-host-gb takes %v GB in each %s pod, whose memory limit is %v. Lower it, or raise pods.%s.resources.limits.memory." (mulf $hostGb $workers) $group.name $limit $group.name) -}}
  {{- end -}}
  {{- if $folder -}}
    {{- $gb := get $settings "kv-disk-gb" | default 10 | mulf $workers -}}
    {{- $spec := (include "kvrelay.pod" $place | fromYaml).spec -}}
    {{- include "kvrelay.checkDiskVolume" (dict "group" $group.name "spec" $spec "folder" (clean $folder) "gb" $gb) -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* Takes a `group`, its pod's `spec`, the disk tier's `folder`, and the `gb` that the pod's workers may keep there. */}}
{{- define "kvrelay.checkDiskVolume" -}}
{{- $container := first .spec.containers -}}
{{- $mount := dict -}}
{{- $depth := -1 -}}
{{- range $container.volumeMounts -}}
  {{- $path := clean (.mountPath | default "") -}}
  {{- if hasPrefix (print $path "/") (print $.folder "/") -}}
    {{- if eq (len $path) $depth -}}
      {{- fail (printf "kv-disk-dir is in %s, where the %s pods would have two volumes." $path $.group) -}}
    {{- else if gt (len $path) $depth -}}
      {{- $mount = . -}}
      {{- $depth = len $path -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- $source := dict -}}
{{- range .spec.volumes -}}
  {{- if and $mount (eq .name $mount.name) -}}
    {{- $source = . -}}
  {{- end -}}
{{- end -}}
{{- if not $source -}}
  {{- fail (printf "kv-disk-dir %s has no volume under it in the %s pods. Give one in kvDisk.volume." .folder .group) -}}
{{- end -}}

{{- $about := eq $source.name "kv-disk" | ternary "kvDisk.volume" (printf "The volume %s, under kv-disk-dir," $source.name) -}}
{{- $emptyDir := $source.emptyDir | default dict -}}
{{- if or $mount.readOnly ($source.persistentVolumeClaim | default dict).readOnly (pick $source "configMap" "secret" "projected" "downwardAPI" "image") -}}
  {{- fail (printf "%s is read-only." $about) -}}
{{- end -}}
{{- if $emptyDir.medium -}}
  {{- fail (printf "%s is in memory, which counts against the pod's limit. Use kv-host-gb for that." $about) -}}
{{- end -}}
{{- $room := include "kvrelay.gigabytes" ($emptyDir.sizeLimit | default 0) | float64 -}}
{{- if and $room (le $room .gb) -}}
  {{- fail (printf "%s has a sizeLimit of %v, and kv-disk-gb lets a %s pod keep %v GB, so it would be evicted." $about $emptyDir.sizeLimit .group .gb) -}}
{{- end -}}
{{- $user := dig "runAsUser" .spec.securityContext.runAsUser $container.securityContext | int -}}
{{- if and $user (eq (dig "type" "" ($source.hostPath | default dict)) "DirectoryOrCreate") -}}
  {{- fail (printf "%s has type DirectoryOrCreate, which makes a folder that only root can write to. Make it for user %d, and use type Directory." $about $user) -}}
{{- end -}}
{{- end -}}

{{/* Takes a Kubernetes quantity. Gives 0 if it cannot read it. */}}
{{- define "kvrelay.gigabytes" -}}
{{- $units := dict "m" 1e-3 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "P" 1e15
      "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 "Pi" 1125899906842624 -}}
{{- $unit := regexFind "[A-Za-z]*$" (toString .) -}}
{{- divf (mulf (toString . | trimSuffix $unit | float64) (get $units $unit | default (empty $unit | ternary 1 0))) 1e9 -}}
{{- end -}}
