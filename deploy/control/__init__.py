"""The controller, and what it does: start-up, supervision, resizing and rolling changes."""
