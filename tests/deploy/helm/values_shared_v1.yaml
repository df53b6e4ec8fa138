model: /models/llama
prefill: 2
decode: 1
prefill-tensor-parallel-size: 2
decode-tensor-parallel-size: 4
topology: shared
pods:
  shared: {devices: 8}
modelCache:
  volume: {persistentVolumeClaim: {claimName: models}}
secrets:
  apiKey: {enabled: false}
networkPolicy: {enabled: false}
disruptionBudget: {enabled: false}
