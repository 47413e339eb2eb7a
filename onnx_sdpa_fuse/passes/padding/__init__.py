"""`--skip-padding`: an encoder's layers compute only the real tokens."""
