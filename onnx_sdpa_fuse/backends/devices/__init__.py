"""One record for each device. `registry.py` lists them."""
