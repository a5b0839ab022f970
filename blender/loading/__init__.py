"""Loads a checkpoint through transformers, arranges its weights for the kernels and checks the result."""
