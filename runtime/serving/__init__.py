"""Many requests at once: the service behind `serve`, `run --batch` and `api.load`, and its HTTP server."""
