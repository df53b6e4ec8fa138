"""OpenTelemetry traces of requests. Only `spans` and `collector` import the SDK, and only while tracing is on."""
