"""What models and kernels work on: the batch, the KV pool's memory, shards and collectives."""
