"""`kvblend precompute` and `kvblend store rebuild`."""
