"""The SQLite journal: encoded spans, their index and delivery state, open runs and counters."""
