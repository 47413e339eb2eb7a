"""The `If` nodes that choose between routes at run time."""
