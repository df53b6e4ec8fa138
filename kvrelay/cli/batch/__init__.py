"""What `kvrelay batch` does: reads the input, keeps the server busy with it, and appends the results."""
