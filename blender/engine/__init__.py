"""The loop that owns the model: scheduling, the decode step, sampling and sparse decoding."""
