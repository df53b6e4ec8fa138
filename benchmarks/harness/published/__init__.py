"""Published checkpoints, without their weights: the configs, and each tensor's name, dtype and shape."""
