"""Reads a user's files and folders as documents, for `kvblend precompute`."""
