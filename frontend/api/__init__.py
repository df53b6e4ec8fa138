"""The HTTP APIs. Each parses a body into the one internal request, and encodes the one stream of events."""
