"""`kvblend eval`, `calibrate` and `bench`."""
