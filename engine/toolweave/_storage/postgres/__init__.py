"""Sessions and journals in PostgreSQL, for many hosts at once. No lock is held between two statements."""
