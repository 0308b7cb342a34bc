"""The SQLite journal: translated spans, one index row per run, and the counters."""
