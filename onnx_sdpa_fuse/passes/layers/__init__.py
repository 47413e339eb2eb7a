"""The rest of each layer, as small rules. `stages.py` lists them in their order."""
