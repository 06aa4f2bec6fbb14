"""The server's log. It never holds a request's text."""

import logging

log = logging.getLogger("kev_server")


def start_logging() -> None:
    """Set up logging for a server process. Inside another program, that program decides what is logged."""
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%dT%H:%M:%S%z")
    logging.getLogger("huggingface_hub").propagate = False  # it has a handler of its own
    log.setLevel(logging.INFO)
