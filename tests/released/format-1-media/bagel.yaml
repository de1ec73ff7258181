sources:
- path: [image_chats.jsonl, image_captions.jsonl]
tokenizer: ./tokenizer
collator: {name: bagel, length: 256, max_patches: 64, max_images: 2, max_height: 16,
  max_width: 16, vae_image_downsample: 4, vit_patch_size: 4, max_num_patch_per_side: 4,
  min_vit_size: 8, vision_start_token_id: 3, vision_end_token_id: 4}
packing: none
batch_size: 1
epochs: 2
seed: 7
cache: cache
