"""Moving the tokens of a whole stack of layers: once before the first, and back after the last."""
