"""Generated from proto/runtrace/v1 by `make proto`."""
