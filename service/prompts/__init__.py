"""From what a client sent to a prompt's tokens, with the segments among them."""
