"""Tokenizers, chat templates, and the spans of a text that have a loss."""
