# BERT's pre-training. Paths are relative to this file.
sources: [data/text.jsonl]
tokenizer: google-bert/bert-base-uncased  # gives the mask token, and the special ones that are never chosen
collator: {name: masked_lm, length: 128}
batch_size: 4
