"""What every part shares: settings, wire messages, errors and block hashes."""
