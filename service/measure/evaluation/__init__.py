"""Questions for eval, calibrate and bench, and their reports."""
