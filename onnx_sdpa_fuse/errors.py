"""The errors that this package raises on purpose. Any other one is a bug."""


class FuseError(ValueError):
    """A model, file or option cannot be used. The message names the cause."""


class UnprovenError(FuseError):
    """Something that a rule needs cannot be shown. `reason` is a clause for the report."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class LeftLayerError(UnprovenError):
    """A rule has found a whole layer that it cannot rewrite. Even the brief report says so."""


class ConversionError(FuseError):
    """The model is sound, but a conversion that was asked for cannot be made safely."""


class UnmeasurableError(FuseError):
    """The model cannot be run here: onnxruntime is missing, or no input can be made for it."""
