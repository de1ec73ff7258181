"""Batches on devices: which rows a host fills, reading ahead, the position, and the check that hosts agree."""
