"""Numbered examples with their sizes, from a store or from a source in memory."""
