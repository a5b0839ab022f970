"""The C++ kernels for x86-64, and their bindings."""
