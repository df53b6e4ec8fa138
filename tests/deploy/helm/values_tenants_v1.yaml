model: Qwen/Qwen3-8B
access-log: true
otlp-traces-endpoint: http://collector.monitoring:4318
tenants:
  ops: {keys: [sesame], admin: true}
  coding:
    keys: ["0123", "12345678901234567890", "1e5", "0x1F", "a<b>&'\"\\#:"]
    weight: 0.5
    priority: interactive
    cache-group: "1.10"
  "007":
    keys: ["sha256:9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08"]
    priority: batch
    requests-per-minute: 600
    tokens-per-minute: 2000000
    max_concurrent: 123456789012
pods:
  frontend:
    env:
      OTEL_TRACES_SAMPLER: parentbased_traceidratio
      OTEL_TRACES_SAMPLER_ARG: "0.1"
      OTEL_EXPORTER_OTLP_HEADERS: {secretKeyRef: {name: collector, key: headers}}
monitoring: {scrape: true}
