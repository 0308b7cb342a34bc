"""Turns a run into OTLP bytes, under the content policy. Pure: no clock, no I/O."""
