"""The method: precompute, probe, select and blend, and the plan that chooses among them."""
