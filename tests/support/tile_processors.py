"""transformers' processors of tiles at tiny sizes, and a tokenizer for the models that have no processor there."""

import functools

import transformers as tf
from media_support import chatml, tokenizer

SQUARE = {"height": 16, "width": 16}
GRIDS = [[16, 32], [32, 16], [32, 32]]
VITA = [f"<{form}>" for tag in ("img", "vid", "patch") for form in (tag, f"/{tag}", f"{tag.upper()}_CONTEXT")]
VITA += [f"<|{place}_of_audio|>" for place in ("begin", "context", "end")]


def with_bos(special, **named):
    made = tokenizer(["<bos>", *special, *named.values()], **named)
    made.bos_token, made.pad_token = "<bos>", "<|im_end|>"
    return made


@functools.cache
def upstream_tokenizer():
    return with_bos([*VITA, "<image>", "<|User|>", "<|Assistant|>"])


@functools.cache
def tiled(name):
    image = {"image_token": "<image>"}
    clip = {"size": {"shortest_edge": 16}, "crop_size": SQUARE}
    llava = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    template = {"chat_template": chatml({"image": "<image>", "video": "<video>"})}
    if name == "llava":
        return tf.LlavaProcessor(tf.CLIPImageProcessor(**clip), with_bos([], **image), **llava, **template)
    if name == "llava_next":
        images = tf.LlavaNextImageProcessor(image_grid_pinpoints=GRIDS, **clip)
        return tf.LlavaNextProcessor(images, with_bos([], **image), **llava, **template)
    if name == "llava_onevision":
        images = tf.LlavaOnevisionImageProcessor(size=SQUARE, image_grid_pinpoints=GRIDS)
        parts = images, with_bos([], video_token="<video>", **image), tf.LlavaOnevisionVideoProcessor(size=SQUARE)
        return tf.LlavaOnevisionProcessor(*parts, 16, "full", **template)
    if name == "pixtral":
        images = tf.PixtralImageProcessor(size={"longest_edge": 32}, patch_size={"height": 4, "width": 4})
        words = with_bos(["[IMG]", "[IMG_BREAK]", "[IMG_END]"])
        return tf.PixtralProcessor(images, words, patch_size=4, chat_template=chatml({"image": "[IMG]"}))
    if name == "llama4":
        names = ("image", "image_start", "image_end", "patch", "tile_x_separator", "tile_y_separator")
        images, words = tf.Llama4ImageProcessor(size=SQUARE, max_patches=4), with_bos([f"<|{n}|>" for n in names])
        return tf.Llama4Processor(images, words, patch_size=4, chat_template=chatml({"image": "<|image|>"}))
    if name == "paligemma":
        images = tf.SiglipImageProcessor(size=SQUARE)
        images.image_seq_length = 4
        return tf.PaliGemmaProcessor(images, with_bos([], **image))
    if name == "gemma3":
        words = with_bos([], boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>")
        return tf.Gemma3Processor(tf.Gemma3ImageProcessor(size=SQUARE), words, chatml({"image": words.boi_token}), 4)
    named = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    words = with_bos([], boa_token="<|audio>", eoa_token="<audio|>", audio_token="<|audio|>", **named)
    sizes = {"patch_size": 2, "max_soft_tokens": 70}
    parts = tf.Gemma4AudioFeatureExtractor(), tf.Gemma4ImageProcessor(**sizes), words, tf.Gemma4VideoProcessor(**sizes)
    return tf.Gemma4Processor(*parts, chatml({kind: f"<|{kind}|>" for kind in ("image", "video", "audio")}))
