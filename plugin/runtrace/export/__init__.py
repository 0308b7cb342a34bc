"""Carries encoded runs from a host to its sidecar."""
