"""The HTTP client of the benchmarks, and of `kvrelay chat`, `batch` and `status`, for any OpenAI-compatible server."""
