"""One file for each store format. A released one is never changed."""
