"""The sidecar: takes runs in, keeps them on disk, and delivers them as OTLP."""
