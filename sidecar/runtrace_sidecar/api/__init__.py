"""The routes that read: the API, the page and the probes."""
