"""Whether a result gives what its original does."""
