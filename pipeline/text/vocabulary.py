from oneshape.text.tokenizer import vocabulary_of  # noqa: F401
