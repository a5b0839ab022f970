"""The model, the three phases, decoding and evaluation. Internal: kvblend has no public Python API."""
