"""A store that replicas share: the catalog in PostgreSQL, and an object store below each one's disk."""
