"""The HTTP client of every benchmark, and of `kvrelay chat` and `status`. It takes any OpenAI-compatible server."""
