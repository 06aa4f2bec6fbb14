"""The root of the project's errors, and this package's own."""


class KevError(Exception):
    """Something the user can mend. The message names the cause."""


class CheckpointError(KevError):
    """A model cannot be found, read or written."""


class ModelChangedError(CheckpointError):
    """A model's files were overwritten while it was in use. Loading it again gives the new model."""
