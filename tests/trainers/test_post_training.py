"""MaxText's programs on Tunix. Each is stopped on one device and resumed on two."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from maxtext.utils.globals import MAXTEXT_ASSETS_ROOT
from maxtext_support import TINY, arguments, elsewhere, metrics, stock
from trainer_data import documents, ids_config, write

import oneshape
from oneshape.adapters.maxtext import train
from oneshape.adapters.maxtext.feed import Feed

LOSS, TOKENS = "learning/loss", "learning/total_weights"
SMALL = {"tokenizer_path": f"{MAXTEXT_ASSETS_ROOT}/tokenizers/tokenizer.llama2", "tokenizer_type": "sentencepiece"}
SMALL |= {"model_name": "qwen3-0.6b", "override_model_config": True}
SMALL |= {"enable_checkpointing": True, "eval_interval": -1, "checkpoint_period": 2}
PAIRS = list(zip(documents(24), documents(24, 1), documents(24, 2), strict=True))


def pairs_config(folder, pairs):
    records = [{"prompt_ids": p, "chosen_ids": c, "rejected_ids": r} for p, c, r in pairs]
    return {"sources": [write(folder / "pairs.jsonl", records)], "cache": str(folder / "cache")}


def taught_config(folder):
    """A teacher who is sure of each token."""
    records = [
        {"input_ids": ids, "teacher_ids": [[each, 0] for each in ids], "teacher_logits": [[30.0, 0.0]] * len(ids)}
        for ids in documents(80)
    ]
    fields = {"teacher_ids": {"dtype": "int32", "shape": [2]}, "teacher_logits": {"dtype": "float32", "shape": [2]}}
    sources = [write(folder / "taught.jsonl", records)]
    return {"sources": sources, "collator": {"token_fields": fields}, "cache": str(folder / "cache")}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Gives the arguments of `train` for a mode, all from the same weights.

    Each mode has taken four steps as `run`, on one device, and then lost its checkpoints after the second.
    """
    home = tmp_path_factory.mktemp("post")
    for name, seed in (("student", 0), ("teacher", 1)):
        train(ids_config(home, 8), arguments(home, name, init_weights_seed=seed, **SMALL))
    student, teacher = (str(home / name / "checkpoints/0/items") for name in ("student", "teacher"))
    configs = {
        "sft": ids_config(home, 80),
        "dpo": pairs_config(home, PAIRS),
        "distill": ids_config(home, 80),
        "offline": taught_config(home),
    }

    def made(mode, name, devices, config=None, **more):
        (folder := home / mode).mkdir(exist_ok=True)
        settings = SMALL | {"load_parameters_path": student, "per_device_batch_size": 2 // devices}
        settings |= {"gradient_accumulation_steps": 2} | more
        if mode in ("sft", "dpo"):
            return config or configs[mode], arguments(folder, name, **settings), mode
        # The teacher reads its settings from the file alone.
        own = TINY | settings | {"load_parameters_path": teacher, "base_output_directory": str(folder)}
        keys = {"base_config": "base.yml", "teacher_overrides": own | {"jax_cache_dir": str(home.parent / "compiled")}}
        keys |= {"offline_data_dir": "attached"} if mode == "offline" else {}
        (file := folder / f"{name}{devices}.yml").write_text(yaml.safe_dump(keys))
        return config or configs[mode], [str(file), *arguments(folder, name, **settings)], "distill"

    made.home = home
    elsewhere([made(mode, "run", 1, steps=4) for mode in configs], 1)
    for mode in configs:
        shutil.rmtree(home / mode / "run" / "checkpoints" / "4")
    return made


def run(config, given, trainer):
    train(config, given, trainer=trainer)


@pytest.fixture
def losses(monkeypatch):
    """Those of each microbatch of a distillation, which writes no file of them."""
    from maxtext.trainers.post_train.distillation.train_distill import MaxTextDistillationTrainer as Trainer

    found, own = [], Trainer._post_process_train_step

    def noted(trainer, aux):
        found.append({key.partition("/")[2]: float(total) / max(float(n), 1) for key, (total, n) in aux.items()})
        own(trainer, aux)

    monkeypatch.setattr(Trainer, "_post_process_train_step", noted)
    return found


@pytest.mark.parametrize("mode", ["sft", "dpo"])
def test_a_run_resumes_with_the_losses_of_an_unbroken_one(job, mode):
    unbroken = metrics(job.home / mode, LOSS)
    run(*job(mode, "run", 2, steps=4, metrics_file=job.home / mode / "resumed.jsonl"))
    assert len(unbroken) == 4 and metrics(job.home / mode, LOSS, "resumed") == pytest.approx(unbroken[2:], rel=1e-4)


@pytest.mark.parametrize("mode", ["distill", "offline"])
def test_a_distillation_resumes_with_the_losses_of_an_unbroken_one(job, mode, losses):
    run(*job(mode, "run", 2, steps=4))
    run(*job(mode, "unbroken", 2, steps=4))
    totals = [each["total_loss"] for each in losses]
    assert len(totals) == 12 and totals[:4] == pytest.approx(totals[8:], rel=1e-4)


def test_a_teachers_stored_logits_meet_the_target_that_they_predict(job, monkeypatch):
    given, own = [], Feed.__next__
    monkeypatch.setattr(Feed, "__next__", lambda feed: given.append(own(feed)) or given[-1])
    run(*job("offline", "aligned", 2, steps=1))
    batch = {key: np.asarray(array) for key, array in given[0].items()}
    trained = batch["targets_segmentation"] > 0
    assert trained.any() and (batch["top_k_indices"][..., 0] == batch["targets"])[trained].all()


def own_pipeline(folder, columns):
    pq.write_table(pa.table(columns), folder / "own.parquet")
    own = {"dataset_type": "grain", "grain_file_type": "parquet", "grain_train_files": folder / "own.parquet"}
    own |= {"tokenize_train_data": False, "grain_worker_count": 0, "train_data_columns": list(columns)}
    return [f"{name}={value}" for name, value in own.items()]


def test_packed_fine_tuning_has_the_loss_of_maxtexts_unpacked_rows(job, tmp_path):
    one = {"steps": 1, "gradient_accumulation_steps": 1}
    run(*job("sft", "packed", 1, ids_config(tmp_path, 12), **one))
    given = job("sft", "own", 1, per_device_batch_size=6, packing=False, use_sft=False, **one)[1]
    stock("post_train.sft.train_sft", given + own_pipeline(tmp_path, {"text": documents(12)}))
    for key in (LOSS, TOKENS):
        assert metrics(job.home / "sft", key, "packed") == pytest.approx(metrics(job.home / "sft", key, "own"), 2e-5)


def test_pairs_have_the_losses_of_maxtexts_own_whatever_the_filler(job, tmp_path):
    two = {
        "steps": 3,
        "gradient_accumulation_steps": 1,
        "num_epoch": 3,
        "enable_data_shuffling": False,
        "learning_rate": 1e-4,
    }
    run(*job("dpo", "ours", 1, pairs_config(tmp_path, PAIRS[:2]) | {"epoch_end": "pad"}, **two))
    columns = dict(zip(("input", "chosen", "rejected"), zip(*PAIRS[:2], strict=True), strict=True))
    stock("post_train.dpo.train_dpo", job("dpo", "own", 2, **two)[1] + own_pipeline(tmp_path, columns))
    own = metrics(job.home / "dpo", LOSS, "own")
    assert own[0] == pytest.approx(np.log(2)) != own[2]
    assert metrics(job.home / "dpo", LOSS, "ours") == pytest.approx(own, 1e-4)


def test_distillation_has_the_loss_of_maxtexts_unpacked_rows(job, tmp_path, losses):
    one = {"steps": 1, "gradient_accumulation_steps": 1}
    run(*job("distill", "packed", 1, ids_config(tmp_path, 12), **one))
    given = job("distill", "own", 1, per_device_batch_size=6, packing=False, **one)[1]
    stock("post_train.distillation.train_distill", given + own_pipeline(tmp_path, {"text": documents(12)}))
    assert losses[0]["total_loss"] == pytest.approx(losses[1]["total_loss"], 2e-5)


def test_fine_tuning_evaluates_every_example_each_time(job, tmp_path):
    held = documents(17, seed=1)
    validation = {"sources": [write(tmp_path / "held.jsonl", [{"input_ids": ids} for ids in held])]}
    run(*job("sft", "judged", 2, ids_config(tmp_path, 80, validation=validation), steps=3, eval_interval=1))
    assert metrics(job.home / "sft", "eval/total_weights", "judged")[-1] == sum(len(ids) - 1 for ids in held)


def test_what_only_the_main_trainer_has_is_refused(job):
    with pytest.raises(oneshape.ConfigError, match="elastic_simulate_job_devices=4 is not supported"):
        run(*job("sft", "refused", 2, elastic_simulate_job_devices=4))
