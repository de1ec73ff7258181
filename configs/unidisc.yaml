# Captioned images and plain text, from two weighted sources. Paths are relative to this file.
sources:
  - {path: data/image_captions.jsonl, weight: 3}
  - {path: data/unidisc_text.jsonl, weight: 1}
tokenizer: bytes
collator:
  name: unidisc
  length: 64
  image_tokenizer: image_codes:encode  # a stand-in for your own; run with PYTHONPATH=configs/data
  image_token_id: 300
  image_vocab_offset: 301
batch_size: 2
