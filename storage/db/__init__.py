"""The catalog's database: its tables, its lock and its migrations."""
