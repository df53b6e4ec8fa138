"""Runs a step on the device: its inputs, the model runner and the CUDA graphs."""
