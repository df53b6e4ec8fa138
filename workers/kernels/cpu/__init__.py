"""The CPU's fast paths: torch's operators, and C kernels that compute in float32."""
