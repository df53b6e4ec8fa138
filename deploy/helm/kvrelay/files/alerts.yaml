# Prometheus alert rules for kvrelay. A cluster is a pair of `namespace` and `job` labels.
#
# Every frontend reports the whole cluster. The inner `max by` keeps a sum right when several of them are scraped.
groups:
  - name: kvrelay
    rules:
      - alert: KvrelayUnreachable
        expr: >-
          max by (namespace, job) (max_over_time(kvrelay_ready[1h]))
          unless on (namespace, job) kvrelay_ready
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No frontend answers Prometheus.
          description: The cluster was scraped within the last hour, and now is not.

      - alert: KvrelayNotReady
        expr: max by (namespace, job) (kvrelay_ready) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The cluster fails its readiness check.
          description: "`kvrelay status` and GET /health give the reason."

      - alert: KvrelayWarning
        expr: max by (namespace, job) (kvrelay_warning) == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The cluster serves, and yet something is wrong, such as KV blocks moving at TCP's speed.
          description: "`kvrelay status` prints the warning, and `kvrelay doctor` measures the links."

      - alert: KvrelayKeyFileRefused
        expr: max by (namespace, job) (kvrelay_key_file_refused) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The tenants file or the key file has changed, and cannot be used.
          description: "The last good one stays, and no frontend can start until it is mended. `kvrelay status` says why."

      - alert: KvrelayRequestsFailing
        expr: >-
          sum by (namespace, job) (max by (namespace, job, run, api, outcome)
            (rate(kvrelay_requests_total{outcome=~"error|unavailable"}[5m])))
          /
          sum by (namespace, job) (max by (namespace, job, run, api, outcome)
            (rate(kvrelay_requests_total{outcome=~"ok|error|unavailable"}[5m])))
          > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Requests fail by the server's fault.
          description: "{{ $value | humanizePercentage }} of them do."

      - alert: KvrelayOverloaded
        expr: >-
          sum by (namespace, job) (max by (namespace, job, run, api)
            (rate(kvrelay_requests_total{outcome="overloaded"}[5m]))) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests are refused with 429, as the queues are full.
          description: "{{ $value | humanize }} a second are. Add workers, or raise --max-queued-requests."

      - alert: KvrelaySlowFirstTokens
        expr: >-
          histogram_quantile(0.9, sum by (namespace, job, le) (max by (namespace, job, run, le)
            (rate(kvrelay_time_to_first_token_seconds_bucket[5m])))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: First tokens are slow.
          description: "One request in ten waits over {{ $value | humanizeDuration }}. Prefill may need more workers."

      - alert: KvrelaySlowTokens
        expr: >-
          histogram_quantile(0.9, sum by (namespace, job, le) (max by (namespace, job, run, le)
            (rate(kvrelay_inter_token_latency_seconds_bucket[5m])))) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Streams are slow.
          description: "One token in ten takes over {{ $value | humanizeDuration }}. Decode may need more workers."

      - alert: KvrelayWorkerDown
        expr: max by (namespace, job, worker) (kvrelay_worker_up) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A worker does not serve.
          description: "{{ $labels.worker }} has been lost or starting for 15 minutes."

      - alert: KvrelayWorkerRestarting
        expr: max by (namespace, job, worker) (increase(kvrelay_worker_restarts_total[30m])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: A worker keeps being restarted.
          description: "The controller's log says why {{ $labels.worker }} was lost."

      - alert: KvrelayFrontendSilent
        expr: max by (namespace, job, frontend) (kvrelay_frontend_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A frontend does not answer the others, so the metrics lack its requests.
          description: "{{ $labels.frontend }} is down, has no CPU to spare, or cannot be reached."

      - alert: KvrelayKvPoolFull
        expr: >-
          max by (namespace, job, worker) (avg_over_time(kvrelay_worker_kv_usage_ratio[5m])) > 0.95
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A worker's KV pool is full, so requests wait or are preempted.
          description: "Requests hold {{ $value | humanizePercentage }} of the blocks of {{ $labels.worker }}."

      - alert: KvrelayTransfersFailing
        expr: >-
          sum by (namespace, job) (max by (namespace, job, worker)
            (rate(kvrelay_transfers_total{outcome="failed"}[5m])))
          /
          sum by (namespace, job) (max by (namespace, job, worker, outcome) (rate(kvrelay_transfers_total[5m])))
          > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: KV hand-offs fail, so decode workers compute those prompts again.
          description: "{{ $value | humanizePercentage }} of them do. The decode workers' logs say why."
