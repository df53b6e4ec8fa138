"""Turns a request into tokens and checks it, under one version of the settings and off the event loop."""
