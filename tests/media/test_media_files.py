import functools
import http.server
import json
import os
import shutil
import threading

import fsspec
import numpy as np
import pytest
from media_support import (
    assert_same_batches,
    examples,
    grey_frames,
    image_bytes,
    noise,
    pipeline,
    processor,
    video_bytes,
    write,
)

import oneshape
from oneshape import DataError
from oneshape.prepare import stores

PICTURE = image_bytes(noise(8, 8))
SLOT = {"max_frames": 5, "max_height": 32, "max_width": 48, "prompt_length": 8}


def clips(path, **keys):
    return pipeline(path, "open_sora_plan", tokenizer="bytes", collator=SLOT, **keys)


def of(folder, reference, **source):
    return clips(write(folder, [{"video": str(reference), "caption": "a"}]), source=source)


def test_a_path_cannot_leave_the_root(tmp_path):
    data, outside = tmp_path / "data", tmp_path / "data-private"
    write(outside, [], {"a.png": PICTURE})
    write(data, [], {"own.png": PICTURE})
    (data / "link.png").symlink_to(outside / "a.png")
    (data / "folder").symlink_to(outside)
    (data / "inner.png").symlink_to("own.png")
    ways = ["../data-private/a.png", outside / "a.png", f"file://{outside}/a.png", "link.png", "folder/a.png"]
    for reference in ways:
        with pytest.raises(DataError, match=r"line 1: .*leads outside media_root"):
            of(data, reference)
        assert of(data, reference, media_root=[str(data), str(outside)])[0]["row_mask"].all()
    for reference in ("inner.png", data / "own.png", "../data/own.png"):
        assert of(data, reference)[0]["row_mask"].all()
    assert of(data, "a.png", media_root=str(outside))[0]["row_mask"].all()


def test_what_is_no_file_or_too_large_is_refused(tmp_path):
    write(tmp_path, [], {"a.png": PICTURE})
    os.mkfifo(tmp_path / "pipe.png")
    for reference, message in {"pipe.png": "there is no file", ".": "there is no file", "a\0": "no path"}.items():
        with pytest.raises(DataError, match=message):
            of(tmp_path, reference)
    with pytest.raises(DataError, match="max_record_bytes"):
        of(tmp_path, "a.png", max_record_bytes=len(PICTURE) - 1)


def test_a_changed_file_is_never_served_from_the_old_store(tmp_path):
    records = [{"video": name, "caption": "a"} for name in ("a.png", "late.png")]
    path = write(tmp_path, records, {"a.png": PICTURE})
    before = clips(path, on_error="skip")
    (tmp_path / "a.png").write_bytes(image_bytes(noise(8, 8, seed=1)))
    after = clips(path, on_error="skip")
    assert not np.array_equal(before[0]["video"], after[0]["video"])
    with pytest.raises(oneshape.PositionError):
        after.resume(before.position(0))
    (tmp_path / "late.png").write_bytes(PICTURE)
    assert (len(after), len(clips(path, on_error="skip"))) == (1, 2)


def test_moving_the_files_is_no_change(tmp_path):
    before = of(write(tmp_path / "here", [], {"a.png": PICTURE}).parent, "a.png")
    batches, position = list(before), before.position(0)
    shutil.move(tmp_path / "here", tmp_path / "there")
    assert_same_batches(of(tmp_path / "there", "a.png").resume(position), batches)
    assert len(list(tmp_path.glob("there/cache/stores/*/manifest.json"))) == 1
    assert_same_batches(of(tmp_path / "there", tmp_path / "there/a.png").resume(position), batches)


def test_training_needs_no_media_file(tmp_path):
    pipe = of(write(tmp_path, [], {"a.png": PICTURE}).parent, "a.png")
    (tmp_path / "a.png").unlink()
    assert pipe[0]["video"].any()


def test_paths_in_a_remote_file_stay_beside_it(tmp_path):
    memory, root = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    memory.pipe({f"{root}/data/a.png": PICTURE, f"{root}/b.png": PICTURE})
    config = {"tokenizer": "bytes", "collator": {"name": "open_sora_plan", **SLOT}, "batch_size": 1}
    config |= {"sources": [f"{root}/data/x.jsonl"], "cache": str(tmp_path), "on_error": "skip"}
    names = ["a.png", "../b.png", f"/{tmp_path.name}/b.png", f"{root}/b.png", "a.png::b", "gone.png"]
    memory.pipe(f"{root}/data/x.jsonl", "".join(f'{{"video": "{name}", "caption": "a"}}\n' for name in names).encode())
    assert [example["file"] for example in examples(oneshape.Pipeline.from_config(config))] == ["a.png"]
    memory.rm(root, recursive=True)


@pytest.fixture
def server(tmp_path):
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            if self.path != "/public/moved.png":
                return super().do_GET()
            self.send_response(302)
            self.send_header("Location", "/private/a.png")
            self.end_headers()

        def log_message(self, *arguments):
            pass

    for folder in ("public", "private"):
        write(tmp_path / "served" / folder, [], {"a.png": PICTURE})
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path / "served")) as web:
        threading.Thread(target=web.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{web.server_port}", requests
        web.shutdown()


def test_a_url_is_fetched_only_where_the_user_asks(tmp_path, server):
    url, requests = server
    public = {"fetch_urls": [f"{url}/public"]}
    for name, source in [("public/a.png", {}), ("private/a.png", public), ("public/%2e%2e/private/a.png", public)]:
        with pytest.raises(DataError, match=r"line 1: .*fetch_urls"):
            of(tmp_path, f"{url}/{name}", **source)
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}/public/a.ts\n#EXT-X-ENDLIST\n"
    (tmp_path / "list.m3u8").write_text(playlist)
    with pytest.raises(DataError, match="no playlist"):
        of(tmp_path, "list.m3u8", fetch_urls=True)
    assert requests == []
    with pytest.raises(DataError, match=r"private/a\.png is a URL that the source may not fetch"):
        of(tmp_path, f"{url}/public/moved.png", **public)
    assert of(tmp_path, f"{url}/public/a.png", **public)[0]["video"].any()
    assert requests == ["/public/moved.png", "/public/a.png"]
    assert of(tmp_path, f"{url}/public/moved.png", fetch_urls=True)[0]["video"].any()
    with pytest.raises(DataError, match=r"line 1: .*404"):
        of(tmp_path, f"{url}/public/gone.png", fetch_urls=True)


def test_a_clip_that_fails_in_training_is_masked_and_counted(tmp_path, caplog):
    good = video_bytes(grey_frames(5), g="1")
    # The last frame's data is overwritten; the header and the first frame are sound.
    end = good.index(b"moov") - 4
    files = {f"{index}.mp4": good for index in range(4)} | {"2.mp4": good[: end - 40] + b"\xff" * 40 + good[end:]}
    path = write(tmp_path, [{"video": name, "caption": "a"} for name in files], files)
    with pytest.raises(DataError, match=r"line 3: 2\.mp4: the file is damaged"):
        clips(path, batch_size=4)[0]
    pipe = clips(path, batch_size=4, epochs=2, on_error="skip")
    batch = pipe[0]
    assert (batch["row_mask"].tolist(), batch["skipped"].tolist()) == ([True, True, False, True], [0, 0, 1, 0])
    assert "line 3" in caplog.text and not batch["video_mask"][2].any()
    assert {key: array.shape for key, array in batch.items()} == {key: spec.shape for key, spec in pipe.spec.items()}
    assert_same_batches(pipe.resume(pipe.position(1)), [pipe[1]])


def test_a_clip_that_is_both_too_long_and_damaged_is_dropped_under_skip(tmp_path):
    good = video_bytes(grey_frames(6), g="1")
    end = good.index(b"moov") - 4
    files = {"good.mp4": good, "bad.mp4": good[: end - 40] + b"\xff" * 40 + good[end:]}
    path = write(tmp_path, [{"video": name, "caption": "a"} for name in files], files)
    (report,) = clips(path, overflow="truncate", on_error="skip").report().sources
    assert (report.truncated, report.dropped) == (1, 1)
    with pytest.raises(DataError, match=r"line 2: bad\.mp4"):
        clips(path, overflow="truncate")


def test_a_small_file_that_names_much_media_is_prepared_in_several_shards(tmp_path, monkeypatch):
    files = {f"{size}.png": image_bytes(noise(size, 32)) for size in range(20, 32)}
    path = write(tmp_path, [{"video": name, "caption": "a"} for name in files], files)
    expected = list(clips(path))
    monkeypatch.setattr(stores, "SMALLEST_SHARD", sum(map(len, files.values())) // 4)
    assert_same_batches(clips(path, cache=str(tmp_path / "other")), expected)
    assert len(list((tmp_path / "other").rglob("*.array_record"))) in (4, 5)


@pytest.mark.parametrize("family", ["qwen2vl", "open_sora_plan"])
def test_a_position_is_refused_when_media_is_decoded_in_another_way(tmp_path, family):
    files = {"a.png": image_bytes(noise(28, 28)), "a.mp4": video_bytes(grey_frames(5))}
    if family == "qwen2vl":
        path = write(tmp_path, [{"text": "<image>", "images": ["a.png"]}], files)
        ways = [
            {"processor": {"name": processor(family), "images_kwargs": {"do_normalize": on}}} for on in (True, False)
        ]
        keys, cause = {"collator": {"length": 64}}, "processor_kwargs"
    else:
        path = write(tmp_path, [{"video": "a.mp4", "caption": "a"}], files)
        ways = [{"source": {"given_frames": [frame]}} for frame in (1, -1)]
        keys, cause = {"collator": SLOT | {"image_to_video": True}, "tokenizer": "bytes"}, "given_frames"
    fresh, reopened, other = (pipeline(path, family, **keys, **way) for way in (ways[0], *ways))
    assert len(fresh.resume(json.loads(json.dumps(reopened.position(0))))) == 1
    with pytest.raises(oneshape.PositionError, match=cause):
        other.resume(fresh.position(0))
