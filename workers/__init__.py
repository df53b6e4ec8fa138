"""The engine: scheduler, block pool, models, kernels, sampler, and the socket loop."""
