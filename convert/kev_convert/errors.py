"""The one error this package raises for a fault that the user can mend."""


class CheckpointError(Exception):
    """A model cannot be found, read or written. The message names the cause and what to do."""
