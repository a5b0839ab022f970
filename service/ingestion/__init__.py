"""Getting documents into a store: in a request, as a job, and in batches from files."""
