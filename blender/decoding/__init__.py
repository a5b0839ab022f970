"""Everything after the first token: sampling, the batched step, sparse attention and scheduling."""
