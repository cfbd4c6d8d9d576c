"""SQLite, PostgreSQL and MySQL. `base` and `waitlist` have the statements that all of them run."""
