"""One interface to a local model or a server."""
