"""Bytes, tensors, files and the catalog. Internal: kvblend has no public Python API."""
