"""A streaming client for any OpenAI-compatible server. `kvrelay bench` and `kvrelay chat` share it."""
