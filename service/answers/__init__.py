"""From a prompt to the pieces of its answer."""
