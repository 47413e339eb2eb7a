"""What each input and output of a model is."""
