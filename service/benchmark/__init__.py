"""`kvblend bench`."""
