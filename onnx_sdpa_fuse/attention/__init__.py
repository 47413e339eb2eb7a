"""Finding attention. This analysis changes nothing, and every pass and check may use it."""
