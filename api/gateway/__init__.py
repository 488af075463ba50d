"""The gateway: the providers' own APIs, served by the daemon. `app.py` has the path of one request."""
