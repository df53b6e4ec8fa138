# On the head of a Ray cluster:  serve deploy serve.yaml      See docs/deploying/ray-up.md.
proxy_location: EveryNode
http_options:
  host: 0.0.0.0
  port: 8000
  keep_alive_timeout_s: 620 # Longer than a load balancer keeps an idle connection.
logging_config:
  enable_access_log: false
applications:
  - name: kvrelay
    import_path: kvrelay.deploy.serve_app:build
    route_prefix: /
    # The keys of `kvrelay serve --config`, but for host and port. The API key is the nodes' KVRELAY_API_KEY.
    # Without that, kvrelay makes one, in ~/.config/kvrelay/kvrelay.key on the head.
    args:
      model: Qwen/Qwen3-32B
      device: cuda
      # 2 x 2 + 1 x 4 = 8 devices.
      prefill: 2
      prefill-tensor-parallel-size: 2
      decode: 1
      decode-tensor-parallel-size: 4
      frontends: 2
      frontend-labels: {kvrelay/group: frontend} # The head, in aws.yaml and hosts.yaml.
      placement-timeout-s: 1800
      # tenants-file: ~/kvrelay/tenants.yaml # On the frontends' nodes. `ray rsync-up` sends it to the head.
