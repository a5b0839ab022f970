"""What a store holds: documents, learned text and jobs."""
