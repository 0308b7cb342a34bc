"""The listeners. Each only checks access, and decodes into the one pipeline or reads a view."""
