"""What frontends and workers say to each other: messages, sockets and block hashes."""
