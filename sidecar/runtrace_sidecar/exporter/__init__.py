"""Delivers the journal's pending runs to an OTLP backend."""
