"""The stages between a receiver and the journal. Each is pure: no clock, no I/O, no mutation."""
