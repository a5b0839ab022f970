"""Reads a GGUF file's header. Nothing here imports torch, so `plan` can use it."""
