"""The request fields that several APIs share."""
