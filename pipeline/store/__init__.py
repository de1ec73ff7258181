"""The store: encoded examples and their plans on disk, with checksums."""
