"""Compares an answer with full prefill's answer to the same tokens."""
