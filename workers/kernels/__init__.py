"""The operations that a model needs, as a plain reference and as fast paths."""
