"""The arithmetic under the runner: plain torch for any device, and compiled kernels for x86 CPUs."""
