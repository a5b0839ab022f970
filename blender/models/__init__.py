"""A loaded model: its weights, its layers and its tokenizer."""
