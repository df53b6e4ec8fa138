"""The layers that the native families share."""
