"""What a frontend keeps of each request: its record, its line in the log, and its tenant's usage."""
