"""Small media files, and processors built from transformers' classes round a tiny tokenizer."""

import functools
import io
import json
from fractions import Fraction

import av
import numpy as np
from PIL import Image

import oneshape

QWEN_PARTS = {
    "image": "<|vision_start|><|image_pad|><|vision_end|>",
    "video": "<|vision_start|><|video_pad|><|vision_end|>",
    "audio": "<|audio_start|><|audio_pad|><|audio_end|>",
}
GLM_PARTS = {
    "image": "<|begin_of_image|><|image|><|end_of_image|>",
    "video": "<|begin_of_video|><|video|><|end_of_video|>",
}
INTERNVL_PARTS = {"image": "<IMG_CONTEXT>\n", "video": "<video>\n"}
SMALL = {"size": {"shortest_edge": 28 * 28, "longest_edge": 112 * 112}}


def chatml(parts):
    media = "".join(f"{{% elif part.type == '{kind}' %}}{{{{ {json.dumps(text)} }}}}" for kind, text in parts.items())
    return (
        "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}"
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        "{% if part.type == 'text' %}{{ part.text }}" + media + "{% endif %}{% endfor %}{% endif %}"
        "{{ '<|im_end|>\\n' }}{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
    )


def tokenizer(special, **named):
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    backend = tokenizers.ByteLevelBPETokenizer()
    words = ["what is in the picture? user assistant a red square, and seconds of the sound"] * 2
    backend.train_from_iterator(words, vocab_size=300, show_progress=False)
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>", *special])
    backend = tokenizers.Tokenizer.from_str(backend.to_str())
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", extra_special_tokens=named)


def qwen_tokenizer():
    named = {f"{kind}_token": f"<|{kind}_pad|>" for kind in QWEN_PARTS}
    for kind in ("vision", "audio"):
        named |= {f"{kind}_bos_token": f"<|{kind}_start|>", f"{kind}_eos_token": f"<|{kind}_end|>"}
    return tokenizer([*named.values(), "<|VQ_reward|>"], **named)


@functools.cache
def processor(family):
    """The family's processor at its classes' default sizes."""
    import transformers as tf

    if family == "supervised":
        return tf.AutoProcessor.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")
    if family == "whisper":
        return tf.AutoProcessor.from_pretrained("openai/whisper-tiny")
    if family == "internvl":
        named = {"start_image_token": "<img>", "end_image_token": "</img>"}
        named |= {"context_image_token": "<IMG_CONTEXT>", "video_token": "<video>"}
        size = {"size": {"height": 56, "width": 56}}
        parts = tf.GotOcr2ImageProcessor(**size), tokenizer(named.values(), **named), tf.InternVLVideoProcessor(**size)
        return tf.InternVLProcessor(*parts, image_seq_length=4, chat_template=chatml(INTERNVL_PARTS))
    if family == "glm4v_moe":
        special = [
            token for kind in GLM_PARTS for token in (f"<|begin_of_{kind}|>", f"<|{kind}|>", f"<|end_of_{kind}|>")
        ]
        parts = tf.Glm4vImageProcessor(), tokenizer(special), tf.Glm4vVideoProcessor()
        return tf.Glm4vProcessor(*parts, chat_template=chatml(GLM_PARTS))
    patch = {"patch_size": 16 if family.startswith("qwen3") else 14}
    videos = tf.Qwen3VLVideoProcessor if family == "qwen3vl" else tf.Qwen2VLVideoProcessor
    parts = {"image_processor": tf.Qwen2VLImageProcessor(**patch), "video_processor": videos(**patch)}
    parts |= {"tokenizer": qwen_tokenizer(), "chat_template": chatml(QWEN_PARTS)}
    if family == "qwen3omni":
        return tf.Qwen3OmniMoeProcessor(feature_extractor=tf.WhisperFeatureExtractor(feature_size=128), **parts)
    return {"qwen2_5vl": tf.Qwen2_5_VLProcessor, "qwen3vl": tf.Qwen3VLProcessor}.get(family, tf.Qwen2VLProcessor)(
        **parts
    )


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8)


def image_bytes(image, format="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, format, **options)
    return file.getvalue()


def grey_frames(count, height=32, width=48):
    """Frame n is the grey 8 * n, so a frame tells its number even after lossy compression."""
    return np.broadcast_to((np.arange(count, dtype=np.uint8) * 8)[:, None, None, None], (count, height, width, 3))


def tone(seconds, rate=16000, pitch=440):
    return (0.5 * np.sin(2 * np.pi * pitch * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def video_bytes(frames, *, fps=10, format="mp4", codec="libx264", times=None, sound=None, rotation=0, **options):
    """`times` are in frames at `fps`, for a video whose rate varies."""
    file = io.BytesIO()
    with av.open(file, "w", format=format) as container:
        stream = container.add_stream(codec, rate=fps, options=options)
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = {"ffv1": "bgr0", "gif": "rgb8"}.get(codec, "yuv420p")
        stream.codec_context.thread_count = 1
        if rotation:
            stream.set_display_rotation(rotation)
        voice = None if sound is None else container.add_stream("pcm_s16le", rate=16000, layout="mono")
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame.pts, frame.time_base = times[number] if times else number, Fraction(1, fps)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if voice:
            write_sound(container, voice, sound[None], 16000)
    return file.getvalue()


def lossless(frames, **options):
    return video_bytes(frames, format="matroska", codec="ffv1", **options)


def audio_bytes(samples, rate=16000, format="wav"):
    channels, file = np.atleast_2d(samples), io.BytesIO()
    codec = {"wav": "pcm_f32le", "flac": "flac", "mp3": "libmp3lame"}[format]
    with av.open(file, "w", format=format) as container:
        stream = container.add_stream(codec, rate=rate, layout="mono" if len(channels) == 1 else "stereo")
        write_sound(container, stream, channels, rate)
    return file.getvalue()


def write_sound(container, stream, channels, rate):
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(channels), format="fltp", layout=stream.layout.name)
    frame.sample_rate, frame.pts = rate, 0
    container.mux(stream.encode(frame))
    container.mux(stream.encode())


def chat(*texts, **columns):
    roles = ("user", "assistant") * len(texts)
    return {"messages": [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)], **columns}


def write(folder, records, files=None, name="data.jsonl"):
    folder.mkdir(parents=True, exist_ok=True)
    for file, data in (files or {}).items():
        (folder / file).write_bytes(data)
    (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder / name


def pipeline(path, family="qwen2vl", *, source=None, collator=None, **keys):
    """One example a row, in order, unless `keys` say otherwise."""
    config = {"sources": [{"path": str(path), **(source or {})}], "cache": str(path.parent / "cache")}
    config |= {"batch_size": 1, "shuffle": False, "packing": "none"}
    options = {}
    if family != "open_sora_plan" and "processor" not in keys:
        config["processor"] = processor(family)
    if family.startswith(("qwen", "glm", "videoalign")) and "processor" not in keys:
        config["processor"] = {"name": processor(family), "images_kwargs": SMALL, "videos_kwargs": SMALL}
        options = {"length": 256, "max_video_patches": 256}
    return oneshape.Pipeline.from_config(config | {"collator": {"name": family, **options, **(collator or {})}} | keys)


def examples(pipe):
    return [example for step in range(len(pipe)) for row in pipe.examples(step) for example in row]


def learned(tokenizer, labels):
    return tokenizer.decode(labels[labels != -100])


def assert_same_batches(first, second):
    assert len(first) == len(second) > 0
    for one, other in zip(first, second, strict=True):
        np.testing.assert_equal(one, other)
