"""Precomputes, in idle time, the text that requests keep bringing."""
