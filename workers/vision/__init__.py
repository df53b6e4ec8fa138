"""Vision towers: from a picture to the embeddings of its tokens."""
