# Captions to generate images from, and chats about images, for BAGEL. Paths are relative to this file.
# No test has loaded this model. The tests run this file with a small stand-in for it.
sources:
  - path: data/image_captions.jsonl
  - path: data/image_chats.jsonl
tokenizer: ByteDance-Seed/BAGEL-7B-MoT
collator:
  name: bagel
  length: 4096
  max_patches: 4096
  max_images: 2
  max_height: 1024
  max_width: 1024
  max_latent_size: 64
  bos_id: 151644
  eos_id: 151645
  vision_start_token_id: 151652
  vision_end_token_id: 151653
  pixel_dtype: uint8
batch_size: 2
