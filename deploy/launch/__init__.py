"""What is settled before any actor starts: the launch config and the model's pinned files."""
