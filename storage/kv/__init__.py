"""Segment files, and the tiers that hold them."""
