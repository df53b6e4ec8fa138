"""Chat templates: finding the right one, learning what it expects, and rendering it."""
