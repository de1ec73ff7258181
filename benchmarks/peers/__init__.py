"""oneshape beside other data pipelines.

`__main__.py` makes the text and prints the tables. `trial.py` times how one pipeline prepares and reads, and
`packers.py` times packing. Each `with_NAME.py` sets one pipeline up for `trial.py`, with these names:

    PACKAGES                        the distributions whose versions are reported
    prepare(text, folder)           writes the text's tokens in the pipeline's own format
    readers(text, folder, mesh)     a `Reader` of that folder for each setting, by name
    from_files(text, folder, mesh)  optional: a first epoch, where that is not `prepare` and then the first reader
"""
