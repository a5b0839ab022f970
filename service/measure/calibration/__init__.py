"""Measures a model's profile, for `kvblend calibrate` and for a server that tunes itself."""
