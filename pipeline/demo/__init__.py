"""`oneshape demo`: small training runs that need no download."""
