"""The model, the three phases and decoding. Internal: kvblend has no public Python API."""
