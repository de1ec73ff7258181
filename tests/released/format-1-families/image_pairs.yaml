sources: [image_pairs.jsonl]
processor:
  name: ./processors/qwen2vl
  images_kwargs:
    size: {shortest_edge: 784, longest_edge: 3136}
  videos_kwargs:
    size: {shortest_edge: 784, longest_edge: 3136}
collator:
  name: qwen2vl_dpo
  length: 96
  max_patches: 16
  max_pairs: 1
  pair_fields: [margin]
batch_size: 1
epochs: 3
seed: 7
cache: cache
