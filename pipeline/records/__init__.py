"""What a record holds, whatever its file format: its type, its cells and its messages."""
