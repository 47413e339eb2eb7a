"""`--runtime`: make the result one that the chosen runtime loads."""
