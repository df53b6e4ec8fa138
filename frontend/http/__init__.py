"""Connections, access, uploads and delivery. It knows no API, and is given the encoder of errors."""
