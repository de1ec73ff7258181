sources: [labelled.jsonl]
collator:
  name: internvl
  length: 16
  max_segments: 3
  image_size: 2
  token_fields: [gain]
  example_fields: [score]
  label_dtype: int32
batch_size: 2
epochs: 2
seed: 7
cache: cache
