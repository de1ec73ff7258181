"""Choices over a finished store: which of its examples are trained on, and which columns are joined to them."""
