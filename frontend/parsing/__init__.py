"""Pure incremental parsers of model output. How the text is cut into chunks never changes their result."""
