"""The encoders that serve one family each, under that family's name."""
