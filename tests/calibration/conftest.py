from tests.evaluation.conftest import new_server, run, server  # noqa: F401
