"""The one internal request: its preprocessing, and its run on the cluster."""
