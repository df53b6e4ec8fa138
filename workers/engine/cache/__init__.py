"""The KV pool's books: which blocks each sequence holds, and the prefix cache."""
