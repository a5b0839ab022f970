"""Paged KV: one pool of blocks, and the sequences that hold them."""
