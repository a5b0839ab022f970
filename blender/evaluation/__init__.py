"""Measures blending against full prefill of the same tokens."""
