"""Loading a checkpoint and running rows through its layers."""
