"""One file for each store format. They change tables and files, and leave indexing to `catalog.reindexing`."""
