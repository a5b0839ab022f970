"""Paged KV: the pool, block tables, the prefix cache, and stored segments on their way into the pool."""
