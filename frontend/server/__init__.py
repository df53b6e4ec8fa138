"""One frontend: its routes, its routers, and the HTTP server that hosts it."""
