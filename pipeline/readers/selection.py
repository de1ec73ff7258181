from oneshape.readers.names import format_of as format_of
