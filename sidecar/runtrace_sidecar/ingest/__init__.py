"""Takes what the receivers and the spool hold through the processors, into the journal."""
