"""The HTTP client of the benchmarks, and of `kvrelay chat` and `status`. It takes any OpenAI-compatible server."""
