"""Limits that both ends know. docs/guarantees.md states them."""

MIB = 1024 * 1024

MAX_REQUEST_BYTES = 32 * MIB
MAX_RUN_BYTES = MAX_REQUEST_BYTES - 64 * 1024
MAX_REQUEST_RUNS = 10_000
MAX_RUN_SPANS = 200_000
MAX_VALUES = 1_700_000
"""In one request, as value_counts.py counts them."""
MAX_NAME_CHARS = 4096
MAX_FIELD_CHARS = 256
"""Of a session, user, model, code or tag."""
MAX_CONTENT_BYTES = 128 * 1024
MAX_ITEMS = 128
"""Of the tags, links or issue paths on one span."""

# What our own clients put in one request.
BATCH_RUNS = 500
BATCH_BYTES = MIB
