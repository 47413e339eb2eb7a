"""The errors that callers can act on."""


class FuseError(ValueError):
    """A model, file or option cannot be used. The message names the cause."""
