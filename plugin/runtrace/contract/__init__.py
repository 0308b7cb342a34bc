"""What plugins and the sidecar agree on: the run model, its two encodings, ids and limits."""
