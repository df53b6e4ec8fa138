"""The hand-off of KV blocks between workers: leases, pulls and transports."""
