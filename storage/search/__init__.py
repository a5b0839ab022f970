"""The indexes that match pasted passages and retrieve stored ones."""
