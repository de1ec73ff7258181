sources: [image_chats.jsonl]
tokenizer: ./tokenizer
collator: {name: deepseekvl2, length: 256, image_size: 8, patch_size: 2, max_crops: 4,
  max_tiles: 10}
packing: none
batch_size: 1
epochs: 2
seed: 7
cache: cache
