"""What each process needs: logs, background work, cancellation, and its limits on files and memory."""
