"""A worker's sockets and threads, around its engine."""
