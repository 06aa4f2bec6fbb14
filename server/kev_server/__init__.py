"""The System One API over HTTP. `run.py` is the process, `app.py` the routes, `answering.py` one request's way."""
