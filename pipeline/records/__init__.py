"""What a record holds, whatever its file format: its layout, its cells and its messages."""
