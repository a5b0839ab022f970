"""HTTP and the command line. Internal: kvblend has no public Python API."""
