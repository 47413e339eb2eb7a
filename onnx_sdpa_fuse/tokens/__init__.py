"""Where the tokens of a batch lie, which nodes mix them, and how to move them."""
