"""Runs an encoder over a source's files, on local cores or on Ray, unless their store is there already."""
