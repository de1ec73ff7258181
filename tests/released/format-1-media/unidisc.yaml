sources: [image_captions.jsonl]
tokenizer: bytes
collator: {name: unidisc, length: 48, image_tokenizer: 'image_codes:encode', image_token_id: 300,
  image_vocab_offset: 301}
packing: none
batch_size: 1
epochs: 2
seed: 7
cache: cache
