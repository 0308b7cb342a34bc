"""What the read API shows. Trees are read back from the stored OTLP, as a backend gets them."""
