sources: [vita.jsonl]
collator: {name: vita, length: 64, max_segments: 2, max_images: 4, image_size: 8, image_seq_length: 4}
packing: none
batch_size: 1
epochs: 3
seed: 7
cache: cache
