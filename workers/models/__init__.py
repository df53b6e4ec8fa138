"""The two model paths: a native fused decoder, and transformers with paged attention."""
