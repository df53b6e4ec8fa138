"""The `kvrelay` command."""
