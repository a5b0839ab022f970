"""The questions that are measured on: from users' files, built in, or generated."""
