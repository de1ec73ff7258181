"""Batches for other systems: Grain streams, exported files and trainers."""
