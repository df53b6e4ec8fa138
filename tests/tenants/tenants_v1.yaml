# Version 1 of the tenants file, with every setting. Never edit it: each later release must read it as it is.
version: 1
tenants:
  ops:    {keys: [a-plain-key], admin: true}
  coding:
    keys:
      - "sha256:9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08"
      - sha256:60303ae22b998861bce3b28f33eec1be758a213c86c93c076dbe9f558c11c752
    weight: 3
    priority: interactive
    cache-group: engineering
  evals:  {keys: [0123], priority: batch, requests-per-minute: 600, tokens-per-minute: 2000000, max-concurrent: 64}
  former: {keys: []}
