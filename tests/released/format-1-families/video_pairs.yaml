sources: [video_pairs.jsonl]
processor:
  name: ./processors/qwen2vl
  images_kwargs:
    size: {shortest_edge: 784, longest_edge: 3136}
  videos_kwargs:
    size: {shortest_edge: 784, longest_edge: 3136}
collator: {name: videoalign, length: 128, max_video_patches: 16, max_pairs: 1}
batch_size: 1
epochs: 3
seed: 7
cache: cache
