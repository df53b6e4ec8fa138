"""What speculative decoding gains and costs, beside a server that does none."""
