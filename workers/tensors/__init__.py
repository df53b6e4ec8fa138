"""What models and kernels work on: the batch, the KV pool's memory, and each rank's shard."""
