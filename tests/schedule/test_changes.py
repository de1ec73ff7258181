import collections
import itertools
import json
import os
import random
import shutil

import jax
import pytest
from jax.sharding import PartitionSpec
from rows import assert_same_batches, from_list, numbered, real_rows, segments_of, tokens_of, write_jsonl
from steered import NAMES, Lab, examples_of, in_order, name_of, on_hosts, saved, tokens_in

from oneshape import DataError, Pipeline, PositionError, tools
from oneshape.sharding.jax import JaxLoader

ALL = ["length", "weights", "sources"]
LENGTHS = [3, 1, 2, 19, 7, 11, 4, 8, 5, 30] * 3


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path, a=LENGTHS, b=LENGTHS[:17], c=[6] * 9)


@pytest.mark.parametrize("seed", range(24))
def test_random_chains_of_changes_lose_and_repeat_no_token(tmp_path, seed):
    rng, weighted = random.Random(seed), seed % 2

    def lengths(most):
        return [rng.choice([1, 2, 3, 5, 8, 13, 40]) for _ in range(rng.randint(3, most))]

    def weight():
        return rng.choice([0.5, 1, 3]) if weighted else None

    lab = Lab(tmp_path, **{name: lengths(25) for name in NAMES})
    keys = {name: {"packing": rng.choice(["whole", "concat", "none"]), "weight": weight()} for name in NAMES}
    run = {"seed": seed, "shuffle": seed % 5 > 0, "epochs": None if weighted else 1}
    listed, length, position, given, step = ["a", "b"], 8, None, [], 0
    # The size of each source at the time of each of its tokens.
    sizes = collections.defaultdict(list)

    for leg in range(7):
        last = leg == 6
        for change in rng.sample(
            ["length", "weight", "add", "remove", "reorder", "append"], rng.randint(0, 3) * (leg > 0)
        ):
            name = rng.choice(NAMES)
            if change == "length":
                length = rng.choice([4, 7, 8, 16, 33])
            elif change == "weight":
                keys[name]["weight"] = weight()
            elif change == "add" and name not in listed:
                listed.insert(rng.randint(0, len(listed)), name)
            elif change == "remove" and name in listed and len(listed) > 1:
                listed.remove(name)
            elif change == "reorder":
                rng.shuffle(listed)
            elif change == "append":
                lab.append(name, lengths(6))
        listed += [name for name in NAMES if last and name not in listed]
        hosts = rng.randint(1, 3)
        # The first position is of a run that did not know that it would be changed.
        run |= {"batch_size": hosts * rng.randint(1, 2), "allow_changes": ALL if leg or seed % 3 else []}
        run["epoch_end"] = rng.choice(["pad", "continue"])
        fresh = lab({name: keys[name] for name in listed}, length, **run)
        pipe = fresh.resume(position) if position else fresh
        if last:
            steps = 250 // pipe.batch_size if weighted else len(pipe)
        else:
            steps = min(rng.randint(0, 12 if weighted else 4), len(pipe))
        batches = on_hosts(pipe, hosts, range(steps))
        assert [pipe.loss_tokens(at) for at in range(steps)] == [(batch["labels"] != -100).sum() for batch in batches]
        now = {name: len(lab.tokens(name)) for name in NAMES}
        for token in in_order(batches):
            given.append(token)
            sizes[name_of(token)].append(now[name_of(token)])
        position, step = saved(pipe, steps), step + steps
        assert position["step"] == step and len(json.dumps(position)) < 1500 * len(NAMES)
        # A preemption, with no change, alters nothing.
        again = fresh.resume(saved(pipe, steps // 2))
        assert len(again) == len(pipe) - steps // 2 or weighted
        assert_same_batches(on_hosts(again, 1, range(steps - steps // 2)), batches[steps // 2 :])
        if leg == 4:
            assert (verification := tools.verify(pipe, steps=3)), str(verification)

    if not weighted:
        assert sorted(given) == lab.tokens(NAMES)
    for name in NAMES:
        own, everything = [token for token in given if name_of(token) == name], lab.tokens(name)
        assert own and divides_into_passes(own, sizes[name], everything), name


def divides_into_passes(tokens, sizes, everything, start=0):
    """Whether each pass is all that the source held at its end, once. The last may be incomplete."""
    ends = (start + size for size in set(sizes) if start + size <= len(tokens) and sizes[start + size - 1] == size)
    return len(set(tokens[start:])) == len(tokens) - start or any(
        sorted(tokens[start:end]) == everything[: end - start] and divides_into_passes(tokens, sizes, everything, end)
        for end in ends
    )


@pytest.mark.parametrize("packing", ["whole", "concat"])
@pytest.mark.parametrize("length", [5, 32])
def test_the_rest_of_the_epoch_is_packed_tightly_and_the_next_is_whole(lab, packing, length):
    before = lab("ab", packing=packing, epochs=3, epoch_end="pad")
    steps = len(before) // 3 + 5
    fresh = lab("ab", length, packing=packing, epochs=3, allow_changes=["length"], batch_size=1)
    after = fresh.resume(saved(before, steps))
    left = len(after) - len(fresh) // 3
    rest = [after[step] for step in range(left)]
    assert tokens_of([*list(before)[steps - 5 : steps], *rest]) == lab.tokens("ab")
    assert left <= len(tokens_of(rest)) / length * (1.0 if packing == "concat" else 1.05) + 2
    assert [after.position(step)["epoch"] for step in (0, left - 1, left)] == [1, 1, 2]
    assert_same_batches(list(after)[left:], list(fresh)[-len(fresh) // 3 :])


@pytest.mark.parametrize("family", ["causal_lm", "llama", "supervised"])
@pytest.mark.parametrize("overflow", ["truncate", "drop"])
def test_an_example_that_is_never_cut_comes_once_by_the_rule_of_its_time(lab, family, overflow):
    def make(length):
        return lab("a", collator={"name": family, "length": length}, overflow=overflow, allow_changes=ALL, batch_size=2)

    def seen(pipe, steps):
        return [list(example["input_ids"]) for step in range(steps) for row in pipe.examples(step) for example in row]

    first = make(8)
    second = make(6).resume(saved(first, 2))
    lab.append("a", [2, 25])
    third = make(20).resume(saved(second, 2))
    early, late = seen(first, 2) + seen(second, 2), seen(third, len(third))
    whole = [example["input_ids"] for file in lab.files["a"] for example in file]
    begun = {ids[0] // 1000 for ids in early}
    left = [ids for ids in whole if ids[0] // 1000 not in begun and (overflow == "truncate" or len(ids) <= 20)]
    assert len(begun) == len(early)
    assert sorted((ids[0] // 1000, len(ids)) for ids in late) == [(ids[0] // 1000, min(20, len(ids))) for ids in left]
    assert tools.verify(third, steps=2)


def test_new_weights_apply_from_the_position_and_each_source_goes_on(lab):
    def make(weight, **keys):
        return lab({"a": {"weight": 1}, "b": {"weight": weight}}, packing="concat", epochs=4, **keys)

    before = make(1)
    after = make(3, allow_changes=["weights"]).resume(saved(before, 5))
    assert len(after) == len(before) - 5
    later = in_order(after)
    assert collections.Counter(map(name_of, later))["b"] / len(later) == pytest.approx(0.75, abs=0.01)
    for name in "ab":
        ours, theirs = ([t for t in tokens if name_of(t) == name] for tokens in (later, in_order(list(before)[5:])))
        assert ours[:200] == theirs[:200]


def test_a_steered_run_reaches_a_far_step_at_once_and_its_position_forgets_finished_passes(lab):
    pipe = lab("ab", epochs=None, allow_changes=ALL)
    sizes = []
    for length in (16, 8) * 4:
        pipe = lab("ab", length, epochs=None, allow_changes=ALL).resume(saved(pipe, 10**9 + 3))
        sizes.append(len(json.dumps(pipe.position(0))))
    assert pipe.position(0)["step"] == 8 * (10**9 + 3) and max(sizes) < sizes[0] + 50


def test_what_is_added_to_a_finished_run_is_all_that_is_left(lab):
    before = lab("ab")
    position, old = saved(before, len(before)), set(lab.tokens("ab"))
    assert not len(lab("ab", 16, allow_changes=ALL).resume(position))
    lab.append("a", [5, 20])
    assert tokens_of(lab("abc", allow_changes=ALL).resume(position)) == sorted(set(lab.tokens("abc")) - old)


def test_a_larger_take_adds_only_what_has_not_been_seen(lab):
    before = lab({"a": {"take": 10}})
    after = lab({"a": {"take": 20}}, allow_changes=["sources"]).resume(saved(before, 2))
    assert tokens_of([before[0], before[1], *after]) == tokens_of(lab({"a": {"take": 20}}))


def test_the_holdout_stays_out_through_changes(lab):
    keys = {"validation": {"holdout": 0.3}, "allow_changes": ALL}
    before = lab("a", **keys)
    lab.append("a", [4] * 12)
    after = lab("a", 16, **keys).resume(saved(before, 3))
    assert tokens_of([*list(before)[:3], *after, *lab("a", split="validation", **keys)]) == lab.tokens("a")


def test_examples_in_memory_change_their_length():
    examples = numbered(LENGTHS)
    before = from_list(examples, packing="concat")
    after = from_list(examples, 20, packing="concat", allow_changes=["length"]).resume(saved(before, 3))
    assert tokens_of([*list(before)[:3], *after]) == tokens_in(examples)


@pytest.mark.parametrize("weighted", [False, True])
def test_text_that_is_appended_is_told_by_its_content(tmp_path, weighted):
    def record(text):
        chat = [{"role": "user", "content": "q"}, {"role": "assistant", "content": text, "weight": 0.5}]
        return {"id": text} | ({"messages": chat} if weighted else {"text": text})

    def make(*files):
        paths = [write_jsonl(tmp_path / f"{name}.jsonl", [record(f"{name}{n}") for n in range(20)]) for name in files]
        source = {"path": paths, "keep_columns": ["id"]}
        collator = {"length": 32, "loss_weights": weighted}
        keys = {"tokenizer": "bytes", "collator": collator, "batch_size": 2, "cache": tmp_path / "cache"}
        return Pipeline.from_config(keys, sources=[source], allow_changes=["sources"])

    before = make("x")
    segments = segments_of([before[0], *make("x", "y").resume(saved(before, 1))])
    assert len(set(segments)) == len(segments) == 40
    segments = segments_of([before[0], *make("y", "x", "z").resume(saved(before, 1))])
    assert len(set(segments)) == len(segments) == 60


@pytest.mark.parametrize(
    ("sources", "length", "allowed", "message"),
    [
        ({"a": 1, "b": 1}, 16, [], r"collator.length was 8 and is now 16\nTo go on .* allow_changes: \[length\]"),
        ({"a": 1, "b": 3}, 8, ["length"], r"a: its weight gave it .*\n.*\n.* allow_changes: \[length, weights\]"),
        ({"a": 1, "b": 3}, 16, ["length"], r"its weight gave it .*\n.*\n.* allow_changes: \[length, weights\]"),
        ({"a": 1, "b": 2, "c": 1}, 8, ["sources"], r"its weight gave it"),
        ({"a": 1, "b": 1, "c": 1}, 8, ["weights"], r"c: is new, with 9 examples\n.*\[sources, weights\]"),
        ({"a": 1, "b": 1, "c": 1}, 16, ["length"], r"c: is new"),
        ({"a": 1}, 8, ["weights"], r"b: is gone, after \d+ rows"),
        ({"b": 1, "a": 1}, 8, [], r"a: was drawn as source 1, and is now 2"),
    ],
)
def test_a_change_that_is_not_allowed_is_named_with_its_remedy(lab, sources, length, allowed, message):
    position = saved(lab({"a": {"weight": 1}, "b": {"weight": 1}}), 3)
    weighted = {name: {"weight": weight} for name, weight in sources.items()}
    with pytest.raises(PositionError, match=message) as error:
        lab(weighted, length, allow_changes=allowed).resume(position)
    assert len(str(error.value)) < 400
    remedy = str(error.value).partition("allow_changes: [")[2].partition("]")[0].split(", ")
    assert len(lab(weighted, length, allow_changes=remedy).resume(position))


def test_a_source_that_waited_needs_only_a_change_of_weights(lab):
    def make(weight):
        return lab({"a": {"weight": 1}, "b": {"weight": weight}}, allow_changes=["weights"])

    assert "b" in map(name_of, in_order(make(1).resume(saved(make(0), 3))))


def test_what_no_key_allows_is_refused_under_all_of_them(lab):
    position = saved(lab("ab"), 3)
    for keys, message in (({"seed": 1}, "seed was 0"), ({"packing": "concat"}, "a: packing was whole")):
        with pytest.raises(PositionError, match=f"(?s){message}.*Undo these changes"):
            lab("ab", 16, allow_changes=ALL, **keys).resume(position)
    # The same sizes, and more examples, but other tokens.
    write_jsonl(lab.folder / "a0.jsonl", examples_of("d", [*LENGTHS, 3]))
    with pytest.raises(PositionError, match=r"a: data was 30 examples .* can only be appended"):
        lab("ab", allow_changes=ALL).resume(position)
    renamed = lab({"a": {"name": "new"}, "b": {}}, allow_changes=ALL).resume(position)
    assert [token for token in tokens_of(renamed) if name_of(token) == "d"] == tokens_in(
        examples_of("d", [*LENGTHS, 3])
    )


def test_a_loader_counts_on_through_a_change(lab):
    def loader(length, **keys):
        pipe = lab("ab", length, packing="concat", skip=[{"step": 4, "batches": 1}], **keys)
        return JaxLoader(pipe, jax.make_mesh((1,), ("data",), devices=jax.devices()[:1]), PartitionSpec("data"))

    first, second = loader(8), loader(16, allow_changes=["length"])
    early = [jax.device_get(batch) for batch in itertools.islice(first, 3)]
    second.load_state_dict(first.state_dict())
    late = []
    for batch in map(jax.device_get, second):
        late.append(batch)
        assert (second.step, second.loss_tokens) == (3 + len(late), (batch["labels"] != -100).sum())
    assert len(second) == second.step and second.state_dict()["epoch"] == 1
    tokens = tokens_of(early + late)
    assert len(set(tokens)) == len(tokens) == len(lab.tokens("ab")) - 4 * 16


def arranged(lab, files, length=8, **keys):
    """A pipeline whose sources have the files of these of the lab's."""
    sources = [{"name": name, "path": [lab.source(each)["path"][0] for each in own]} for name, own in files.items()]
    config = {"collator": {"length": length}, "batch_size": 2, "overflow": "split", "cache": lab.folder / "cache"}
    return Pipeline.from_config(config, sources=sources, allow_changes=ALL, **keys)


@pytest.mark.parametrize("seed", range(12))
def test_files_that_move_between_sources_are_read_once(tmp_path, seed):
    rng, position, given = random.Random(seed), None, []
    lab = Lab(tmp_path, **{name: [rng.choice([1, 3, 8, 20]) for _ in range(rng.randint(4, 14))] for name in NAMES})
    packing = rng.choice(["whole", "concat"])
    for leg in range(4):
        files = collections.defaultdict(list)
        for name in rng.sample(NAMES, len(NAMES)):
            files[rng.choice("xyz")].append(name)
        fresh = arranged(lab, files, rng.choice([8, 8, 11]), packing=packing)
        pipe = fresh.resume(position) if position else fresh
        steps = len(pipe) if leg == 3 else min(rng.randint(1, 4), len(pipe))
        batches, position = list(itertools.islice(pipe, steps)), saved(pipe, steps)
        assert_same_batches(itertools.islice(fresh.resume(saved(pipe, 0)), steps), batches)
        given += tokens_of(batches)
    assert sorted(given) == lab.tokens(NAMES)
    assert (verification := tools.verify(pipe, steps=1)), str(verification)


@pytest.mark.parametrize("seed", [7, 55, 2, 3, 5, 8])
def test_the_suggested_allow_changes_is_enough_for_moves_with_holdouts_takes_and_copies(tmp_path, seed):
    rng, files, shared = random.Random(seed), [], seed % 6 == 1
    for n in range(5):
        own = numbered([rng.choice([1, 3, 8, 20]) for _ in range(rng.randint(6, 12))], n * 40)
        files.append(own + own[:2] + (files[0][:2] if shared and files else []))
    paths = [write_jsonl(tmp_path / f"{n}.jsonl", own) for n, own in enumerate(files)]
    config = {"overflow": "split", "batch_size": 2, "cache": tmp_path / "cache", "epochs": None if seed % 7 == 5 else 1}
    config |= {"validation": {"holdout": 0.2}} if seed % 3 == 2 else {}
    position, given = None, collections.Counter()
    for leg in range(3):
        groups = collections.defaultdict(list)
        for path in rng.sample(paths, 5):
            groups[rng.choice("xyz")].append(path)
        config["sources"] = [{"path": own, "take": 0.7 if seed % 5 == 3 else None} for own in groups.values()]
        for source in config["sources"] if seed % 7 == 5 else ():
            source |= {"weight": rng.choice([1, 2]), "max_passes": 1}
        config["collator"] = {"length": rng.choice([8, 11])}
        pipe = fresh = Pipeline.from_config(config)
        if position:
            with pytest.raises(PositionError, match="set allow_changes") as error:
                fresh.resume(position)
            remedy = str(error.value).partition("allow_changes: [")[2].partition("]")[0].split(", ")
            pipe = Pipeline.from_config(config, allow_changes=remedy).resume(position)
        steps = len(pipe) if leg == 2 else min(rng.randint(1, 5), len(pipe))
        given.update(tokens_of(itertools.islice(pipe, steps)))
        position = saved(pipe, steps)
    everything = collections.Counter(tokens_of(fresh))
    assert given.keys() == everything.keys() and (given <= everything if shared else given == everything)


def test_copies_of_a_record_in_two_sources_are_not_read_again_when_these_are_joined(lab):
    lab.files["b"][0] += lab.files["a"][0][:20]
    before = arranged(lab, {"x": "a", "y": "b"})
    after = arranged(lab, {"z": "ba"}).resume(saved(before, len(before)))
    assert not len(after)


def test_a_position_stays_small_with_long_options_and_many_stages(tmp_path):
    path = write_jsonl(tmp_path / f"{'long' * 50}.jsonl", [{"prompt": "q", "completion": f"{n}"} for n in range(9)])
    sources = [
        {"path": path, "name": name * 300, "weight": 1, "where": {"prompt": ["q", name * 3000]}} for name in "ab"
    ]
    schedule = [{"start_row": at, "weights": {"a" * 300: at}} for at in range(1, 1001)]
    keys = {"tokenizer": "bytes", "collator": {"length": 32}, "batch_size": 2, "cache": tmp_path / "cache"}
    pipe = Pipeline.from_config(keys, sources=sources, mix={"schedule": schedule}, epochs=None)
    assert len(json.dumps(pipe.position(600))) < 3000
    assert_same_batches([pipe.resume(saved(pipe, 600))[0]], [pipe[600]])


def test_a_stage_that_another_rule_of_mixing_began_at_another_row_needs_no_permission(lab):
    def make(start):
        mix = {"schedule": [{"start_tokens": start, "weights": {"b": 3}}]}
        return lab({"a": {"weight": 1}, "b": {"weight": 1}}, mix=mix)

    position = saved(make(40), 4)
    with pytest.raises(PositionError, match="other weights or starts"):
        make(50).resume(position)
    assert make(50).resume(position | {"mixing": 1}).position(0)["rows"] == position["rows"]


def test_a_holdout_that_takes_a_source_of_one_prompt_whole_names_the_way_out(tmp_path):
    path = write_jsonl(tmp_path / "poems.jsonl", [{"prompt": "A poem.", "completion": f"{n}"} for n in range(40)])
    keys = {
        "sources": [path],
        "tokenizer": "bytes",
        "collator": {"length": 32},
        "batch_size": 2,
        "cache": tmp_path / "c",
    }
    with pytest.raises(DataError, match="holdout_by: record"):
        for split in ("train", "validation"):
            Pipeline.from_config(keys, split, validation={"holdout": 0.5})


def test_a_move_is_refused_if_the_store_that_was_read_is_gone_but_a_new_source_is_not(lab):
    position = saved(arranged(lab, {"x": "a", "y": "b"}), 5)
    shutil.rmtree(lab.folder / "cache")
    with pytest.raises(PositionError, match="x may have examples of y, which is gone"):
        arranged(lab, {"x": "ab"}).resume(position)
    assert set(tokens_of(arranged(lab, {"x": "a", "z": "c"}).resume(position))) > set(lab.tokens("c"))


@pytest.mark.parametrize("ending", ["", "/", "/train.jsonl", "/*.jsonl"])
def test_a_source_is_replaced_by_one_whose_path_ends_alike(tmp_path, ending):
    def make(names, **keys):
        for name in names:
            (tmp_path / name).mkdir(exist_ok=True)
            write_jsonl(tmp_path / name / "train.jsonl", examples_of(name, [4] * 9))
        config = {"collator": {"length": 8}, "batch_size": 2, "cache": tmp_path / "cache"}
        return Pipeline.from_config(config, sources=[f"{tmp_path / name}{ending}" for name in names], **keys)

    position = saved(make("ab"), 2)
    with pytest.raises(PositionError, match=r"set allow_changes: \[sources\]"):
        make("ac").resume(position)
    assert set(map(name_of, tokens_of(make("ac", allow_changes=["sources"]).resume(position)))) == {"a", "c"}


@pytest.mark.parametrize("keep_cache", [True, False])
def test_a_folder_of_which_an_older_reading_took_other_files_does_not_restart(tmp_path, keep_cache):
    def make():
        keys = {"collator": {"length": 8}, "batch_size": 2, "cache": tmp_path / "cache", "allow_changes": ["sources"]}
        return Pipeline.from_config(keys, sources=[f"{tmp_path}/data/"])

    (tmp_path / "data").mkdir()
    files = [write_jsonl(tmp_path / f"data/{name}.jsonl", examples_of(name, [4] * 9)) for name in "ab"]
    position = saved(make(), 2)
    position["sources"][0] |= {"name": "", "first_key": None, "encoding": {"reading": 1}}
    os.remove(files[0])
    if not keep_cache:
        shutil.rmtree(tmp_path / "cache")
    with pytest.raises(PositionError, match="reads its files otherwise"):
        make().resume(position)


def test_a_small_weight_holds_over_many_changes_of_the_weights(lab):
    pipe, drawn = None, collections.Counter()
    for change in range(60):
        weights = {"a": {"weight": 0.99 + change % 2 / 100}, "b": {"weight": 0.01}}
        fresh = lab(weights, packing="concat", epochs=None, epoch_end="continue", allow_changes=["weights"])
        pipe = fresh.resume(saved(pipe, 3)) if pipe else fresh
        drawn.update(name_of(row[0][0]) for row in real_rows(itertools.islice(pipe, 3)))
    assert abs(drawn["b"] - 7.2) <= 1
