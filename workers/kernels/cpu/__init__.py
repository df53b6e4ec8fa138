"""The CPU's fast paths: torch's operators, and C kernels for float32."""
