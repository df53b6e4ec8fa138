"""The parts of `gpu_check` and `gpu_speed`."""
