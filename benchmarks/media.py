"""Images, videos and speech from a store to batches, beside a plain decoder and the model's own processor.

python benchmarks/media.py [--images N] [--workers]

Everything runs on one thread, in turns, and the best of several rounds of CPU time counts. The peer starts from files
in memory and makes no batch. `--workers` compares two loader workers with one by the clock, on an idle machine.
"""

import argparse
import io
import json
import tempfile
import time
import wave
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import av
import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

import oneshape

ROUNDS, FRAMES, FPS = 4, 100, 25
PARTS = "{% for p in m.content %}{{ p.text if p.type == 'text' else '<|' + p.type + '_pad|>' }}{% endfor %}"
TEMPLATE = (
    f"{{% for m in messages %}}{{{{ m.role }}}}: {{% if m.content is string %}}{{{{ m.content }}}}{{% else %}}{PARTS}"
)
TEMPLATE += "{% endif %}<|im_end|>{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"


def qwen_processor() -> Any:
    """Qwen2-VL's classes at their default sizes, round a tokenizer of bytes."""
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(["a"], vocab_size=256, show_progress=False)
    named = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(backend.to_str()),
        eos_token="<|im_end|>",
        extra_special_tokens=named,
    )
    images, videos = transformers.Qwen2VLImageProcessor(), transformers.Qwen2VLVideoProcessor()
    return transformers.Qwen2VLProcessor(images, tokenizer, videos, chat_template=TEMPLATE)


def picture(rng: np.random.Generator, height: int, width: int) -> np.ndarray:
    """Soft shapes with some grain, which JPEG shrinks about as it does a photograph."""
    shapes = Image.fromarray(rng.integers(0, 256, (height // 24, width // 24, 3), np.uint8)).resize((width, height))
    return np.clip(np.asarray(shapes) + rng.normal(0, 4, (height, width, 1)), 0, 255).astype(np.uint8)


def jpeg(rng: np.random.Generator) -> bytes:
    Image.fromarray(picture(rng, 480, 640)).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def mp4(rng: np.random.Generator) -> bytes:
    scene = picture(rng, 360, 640 + 2 * FRAMES)
    with av.open(file := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=FPS, width=640, height=360, options={"preset": "veryfast"})
        for shift in range(0, 2 * FRAMES, 2):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(scene[:, shift : shift + 640].copy(), "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def wav(rng: np.random.Generator) -> bytes:
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes(rng.integers(-3000, 3000, rng.integers(4 * 16000, 16 * 16000), np.int16).tobytes())
    return file.getvalue()


def frames_of(data: bytes) -> np.ndarray:
    """Two frames a second. Decoding stops at the last of them, and only they are converted."""
    wanted, frames = {-(-step * FPS // 2) for step in range(2 * FRAMES // FPS)}, []
    with av.open(io.BytesIO(data)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        for number, frame in zip(range(max(wanted) + 1), container.decode(video=0), strict=False):
            if number in wanted:
                frames.append(frame.to_ndarray(format="rgb24"))
    return np.stack(frames)


def samples_of(data: bytes) -> np.ndarray:
    with wave.open(io.BytesIO(data)) as sound:
        return np.frombuffer(sound.readframes(sound.getnframes()), np.int16).astype(np.float32) / 32768


def pipeline(folder: Path, kind: str, files: Sequence[bytes], processor: Any, batch_size: int, **collator: Any) -> Any:
    with open(folder / f"{kind}.jsonl", "w") as records:
        for number, data in enumerate(files):
            (folder / f"{kind}{number}").write_bytes(data)
            chat = {"prompt": f"<{kind}>What is this?", "completion": f"Number {number}."}
            record = {"text": "Some words.", "language": "en"} if kind == "audio" else chat
            print(json.dumps(record | {kind: f"{kind}{number}"}), file=records)
    config = {"sources": [str(folder / f"{kind}.jsonl")], "cache": str(folder / "cache"), "batch_size": batch_size}
    return oneshape.Pipeline.from_config(config | {"processor": processor, "collator": collator})


def drain(items: Iterable[Any]) -> None:
    for _ in items:
        pass


def compare(title: str, files: Sequence[bytes], peer: Callable[[bytes], Any], pipes: dict[str, Any]) -> None:
    """Prints a row for each pipeline."""
    ways = {"": lambda: drain(map(peer, files))} | {name: lambda pipe=pipe: drain(pipe) for name, pipe in pipes.items()}
    best = dict.fromkeys(ways, np.inf)
    for _ in range(ROUNDS):
        for name, way in ways.items():
            start = time.process_time()
            way()
            best[name] = min(best[name], time.process_time() - start)
    for name, pipe in pipes.items():
        size = sum(array.nbytes for array in pipe[0].values()) / 2**20
        rates = f"{len(files) / best['']:.1f} | {len(files) / best[name]:.1f} | {best[''] / best[name]:.2f}"
        print(f"| {title} | {name} | {rates} | {size:.1f} |", flush=True)


def by_the_clock(pipe: Any, workers: int) -> float:
    """Batches a second, once the workers have started. Each page of the pixels is read, as a transfer would."""
    times = []
    for batch in pipe.data_loader(workers):
        batch["pixel_values"].reshape(-1).view(np.uint8)[::4096].sum()
        times.append(time.perf_counter())
    return (len(times) - 1 - len(times) // 4) / (times[-1] - times[len(times) // 4])


def main(argv: Sequence[str] | None = None) -> None:
    """Prints a table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=160)
    parser.add_argument("--workers", action="store_true")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    rng, qwen, dtypes = np.random.default_rng(0), qwen_processor(), ("float32", "uint8")
    whisper = transformers.AutoProcessor.from_pretrained("openai/whisper-tiny")
    images, videos, sounds = (
        [make(rng) for _ in range(count)] for make, count in ((jpeg, args.images), (mp4, 4), (wav, 64))
    )

    def image_peer(data: bytes) -> Any:
        return qwen.image_processor(Image.open(io.BytesIO(data)))

    def video_peer(data: bytes) -> Any:
        return qwen.video_processor(frames_of(data), do_sample_frames=False)

    def sound_peer(data: bytes) -> Any:
        return whisper.feature_extractor(samples_of(data), sampling_rate=16000)

    with tempfile.TemporaryDirectory() as name:

        def pipes(kind: str, files: Sequence[bytes], **budgets: int) -> dict[str, Any]:
            options = {"name": "qwen2vl", "length": 4096, **budgets}
            return {each: pipeline(Path(name), kind, files, qwen, 2, pixel_dtype=each, **options) for each in dtypes}

        print("| Files | Pixels | Decoder and processor | oneshape | Ratio | MiB a batch |\n|---|---|--:|--:|--:|--:|")
        compare("JPEG, 640 x 480", images, image_peer, pipes("image", images, max_patches=8192))
        compare(
            "H.264, 4 s of 640 x 360", videos, video_peer, pipes("video", videos, max_patches=0, max_video_patches=9600)
        )
        speech = pipeline(Path(name), "audio", sounds, whisper, 8, name="whisper")
        compare("WAV, 4 to 16 s, for Whisper", sounds, sound_peer, {"float32": speech})
        for dtype, pipe in pipes("image", images * 4, max_patches=8192).items() if args.workers else ():
            one, two = by_the_clock(pipe, 1), by_the_clock(pipe, 2)
            print(f"{dtype}: {one:.1f} batches a second with one worker and {two:.1f} with two, {two / one:.2f} times.")


if __name__ == "__main__":
    main()
