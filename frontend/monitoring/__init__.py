"""What the frontends count, and how any one of them reports on the whole cluster."""
