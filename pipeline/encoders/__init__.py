"""Encoders turn records into examples. There is one for each task, and `source.py` runs them."""
