"""Convert a float32 model to float16, keeping in float32 what needs it."""
