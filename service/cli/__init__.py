"""The `kvblend` command. Commands import the model's code only when they run."""
