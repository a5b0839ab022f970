"""Which sentence of the context each sentence of an answer came from."""
