"""One file a model family. `registry.py` has their names."""
