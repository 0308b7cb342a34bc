"""Reads each library's requests, responses and messages. Nothing here keeps any state."""
