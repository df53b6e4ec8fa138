"""A disaggregated LLM serving cluster."""
