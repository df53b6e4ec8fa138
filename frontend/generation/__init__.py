"""The one internal request, and its run on the cluster."""
