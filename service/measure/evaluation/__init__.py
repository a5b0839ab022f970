"""`kvblend eval`."""
