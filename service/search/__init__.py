"""Finding passages for a question: the embedding model, follow-up questions, and the search itself."""
