"""Precomputes, in the background, the text that requests keep bringing."""
