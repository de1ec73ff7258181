"""Each mode of MaxText's main trainer is stopped, and resumed on another number of devices."""

import numpy as np
import pytest
from maxtext_support import UNCACHED, arguments, elsewhere, metrics
from trainer_data import documents, ids_config, write

import oneshape
from oneshape.adapters.maxtext import train

LOSS, TOKENS, GRADIENT = "learning/loss", "learning/total_weights", "learning/raw_grad_norm"


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """The settings that load one model, since random weights depend on the mesh."""
    folder = tmp_path_factory.mktemp("weights")
    train(ids_config(folder, 8), arguments(folder, enable_checkpointing=True))
    return {"enable_checkpointing": True, "load_parameters_path": folder / "run" / "checkpoints" / "0" / "items"}


def mixture(folder, **keys):
    other = write(folder / "other.jsonl", [{"input_ids": ids} for ids in documents(60, seed=1)])
    config = ids_config(folder, 120, epochs=None, **keys)
    return config | {"sources": [{"path": config["sources"][0], "weight": 2}, {"path": other, "weight": 1}]}


def both(folder, key):
    return metrics(folder, key, "first") + metrics(folder, key)


@pytest.mark.parametrize("kind", ["enable_emergency_checkpoint", "enable_multi_tier_checkpointing"])
def test_a_local_checkpoint_resumes_through_ramp_up_a_skip_and_a_change(kind, weights, tmp_path):
    config = mixture(tmp_path, skip=[{"step": 1, "batches": 1}], allow_changes=["weights"])
    changed = config | {"sources": [each | {"weight": 1} for each in config["sources"]]}
    for host in "01":
        (tmp_path / f"local{host}").mkdir()
    local = {kind: True, "local_checkpoint_directory": tmp_path / "localHOST", "local_checkpoint_period": 1}
    local |= {"multi_tier_checkpointing_backup_interval_minutes": 9} if "tier" in kind else {}

    def ramp(devices):
        sizes = {"per_device_batch_size": 8 // devices, "per_device_batch_size_start": 4 // devices}
        sizes |= {"per_device_batch_size_increment": 4 // devices, "global_rampup_samples": 16}
        return weights | sizes | {"enable_rampup_batch_size": True, "ici_data_parallelism": 2 if "tier" in kind else 1}

    # Orbax restores a local checkpoint only on the mesh that saved it, and only Kubernetes makes the second tier. It
    # cannot send the random keys in an emergency checkpoint to a second replica, whatever the input, so that has one.
    jobs = [("first", config, 3, 2), ("second", changed, 6, 2 if "tier" in kind else 1)]
    for name, own, steps, devices in jobs:
        settings = ramp(2 * devices) | local | {"metrics_file": tmp_path / f"{name}HOST.jsonl", "checkpoint_period": 2}
        elsewhere([(own, arguments(tmp_path, steps=steps, **settings | UNCACHED), "pre_train")], devices, hosts=2)
    assert not list(tmp_path.rglob("process_0.json")), "these checkpoints should hold no iterator"

    # Ordinary checkpoints are the oracle, since a change needs a stop.
    train(config, arguments(tmp_path, "usual", steps=3, metrics_file=tmp_path / "early.jsonl", **ramp(2)))
    train(changed, arguments(tmp_path, "usual", steps=steps, **ramp(2)))
    for key in (TOKENS, LOSS):
        usual = metrics(tmp_path, key, "early") + metrics(tmp_path, key, "usual")
        resumed = [value for name, *_ in jobs for value in metrics(tmp_path, key, f"{name}0")]
        assert len(usual) == steps and resumed == pytest.approx(usual, rel=1e-4)


def test_a_resized_job_goes_on_with_packed_and_mixed_rows(weights, tmp_path):
    config, modes = mixture(tmp_path), ("constant_padded", "constant_grad_accum", "scaled")

    def job(mode, steps, **more):
        elastic = {"elastic_simulate_job_devices": 3, "elastic_global_batch_size_mode": mode}
        sizes = {"ici_data_parallelism": -1, "ici_fsdp_parallelism": 1}
        return arguments(tmp_path / mode, steps=steps, **weights, **elastic, **sizes, **more)

    for mode in modes:
        (tmp_path / mode).mkdir()
    jobs = [job(mode, 2, metrics_file=tmp_path / mode / "first.jsonl") for mode in modes]
    elsewhere([(config, each, "pre_train") for each in (*jobs, job("scaled", 5, run_name="unbroken"))], 3)
    for mode in modes:
        train(config, job(mode, 5))

    for mode in modes[:2]:
        for key in (TOKENS, LOSS):
            unbroken = metrics(tmp_path / "scaled", key, "unbroken")
            assert len(unbroken) == 5 and both(tmp_path / mode, key) == pytest.approx(unbroken, rel=1e-4)
    pipe = oneshape.Pipeline.from_config(config, collator={"length": 64}, batch_size=1)
    ends = [0, 3, 6, 8, 10, 12]
    rows = [sum(map(pipe.loss_tokens, range(ends[step], ends[step + 1]))) for step in range(5)]
    assert both(tmp_path / "scaled", TOKENS) == rows


def test_rows_that_are_dealt_for_tokamax_have_falling_ids_and_the_same_loss(tmp_path, monkeypatch):
    from oneshape.adapters.maxtext.feed import Feed

    random, given, stock = np.random.default_rng(0), [], Feed.__next__
    lengths = [2000] * 2 + [100] * 40
    source = write(tmp_path / "long.jsonl", [{"input_ids": random.integers(1, 250, n).tolist()} for n in lengths])
    config = {"sources": [source], "cache": str(tmp_path / "cache"), "shuffle": False}
    monkeypatch.setattr(Feed, "__next__", lambda feed: given.append(stock(feed)) or given[-1])
    for name in ("plain", "dealt"):
        settings = {"max_target_length": 2048, "per_device_batch_size": 2, "use_tokamax_splash": name == "dealt"}
        train(config, arguments(tmp_path, name, **settings))
    plain, dealt = (np.asarray(batch["inputs_segmentation"]) for batch in given)
    assert sorted((plain.max(1) == 1).reshape(2, 2).sum(1)) == [0, 2]
    assert (dealt.max(1) == 1).reshape(2, 2).sum(1).tolist() == [1, 1] and (np.diff(dealt) <= 0).all()
    for key in (TOKENS, LOSS, GRADIENT):
        assert metrics(tmp_path, key, "dealt") == pytest.approx(metrics(tmp_path, key, "plain"), rel=1e-4)


GEMMA = {"model_name": "gemma3-4b", "override_model_config": True, "use_multimodal": True, "max_target_length": 576}
GEMMA |= {"image_size_for_vit": 32, "patch_size_for_vit": 2, "conv_stride_for_vit": 2, "hidden_size_for_vit": 16}
GEMMA |= {"intermediate_size_for_vit": 16, "num_hidden_layers_for_vit": 1, "num_attention_heads_for_vit": 1}
GEMMA |= {"freeze_vision_encoder_params": False, "scan_layers": False, "dtype_mm": "float32"}


def pictures(folder, name, order):
    """Examples whose tokens stay in place while their images take this order."""
    images = np.random.default_rng(0).uniform(-1, 1, (len(order), 1, 3, 32, 32)).round(2)
    records = []
    for at, answer in zip(order, documents(len(order)), strict=True):
        prompt = [2, 317, *[319] * 256, 318]
        ids = {"input_ids": prompt + answer[:20], "labels": [-100] * len(prompt) + answer[:20]}
        records.append(ids | {"pixel_values": images[at].tolist()})
    collator = {"name": "gemma3", "image_start_token_id": 317, "image_end_token_id": 318, "image_token_id": 319}
    return {"sources": [write(folder / f"{name}.jsonl", records)], "collator": collator, "cache": str(folder / "cache")}


def test_packed_images_have_the_loss_of_one_in_a_row_and_resume(tmp_path):
    config = pictures(tmp_path, "a", [0, 1, 2, 3]) | {"epochs": None}
    train(config, arguments(tmp_path, "start", enable_checkpointing=True, **GEMMA))
    loaded = GEMMA | {"load_parameters_path": tmp_path / "start/checkpoints/0/items", "enable_checkpointing": True}
    train(config, arguments(tmp_path, "alone", packing=False, per_device_batch_size=2, **loaded))
    train(pictures(tmp_path, "b", [1, 0, 3, 2]), arguments(tmp_path, "swapped", **loaded))
    train(config, arguments(tmp_path, "unbroken", steps=3, **loaded))
    for key in (TOKENS, LOSS, GRADIENT):
        assert metrics(tmp_path, key, "unbroken")[:1] == pytest.approx(metrics(tmp_path, key, "alone"), rel=2e-5)
    assert metrics(tmp_path, LOSS, "swapped") != pytest.approx(metrics(tmp_path, LOSS, "alone"), rel=1e-4)

    first = arguments(tmp_path, per_device_batch_size=2, metrics_file=tmp_path / "first.jsonl", **loaded)
    elsewhere([(config, first, "pre_train")], 1)
    train(config, arguments(tmp_path, steps=3, **loaded))
    assert both(tmp_path, LOSS) == pytest.approx(metrics(tmp_path, LOSS, "unbroken"), rel=1e-4)
