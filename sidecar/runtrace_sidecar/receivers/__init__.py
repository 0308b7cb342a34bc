"""The listeners that take runs in. Each checks access, and hands requests to the one pipeline."""
