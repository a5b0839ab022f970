"""Many machines, on Ray: replicas behind one HTTP interface, and batches over many workers."""
