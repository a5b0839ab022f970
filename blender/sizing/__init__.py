"""Memory and disk sizing from a `config.json` alone. Nothing here imports torch or transformers."""
