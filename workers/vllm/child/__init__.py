"""What runs in vLLM's interpreter. It may import only vLLM's own dependencies, llguidance and light parts of kvrelay.

vLLM promises no stability for the names used here, which is why `core/vllm/environment.py` bounds its version.
"""
