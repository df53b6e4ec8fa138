"""Tool definitions, rewritten so that a template shows all of them."""
