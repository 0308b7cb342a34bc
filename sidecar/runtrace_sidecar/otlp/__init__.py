"""The one encoder of OTLP, and the names that it uses."""
