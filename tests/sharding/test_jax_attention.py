"""`packed_attention`. The oracle is JAX's dense attention, under a mask that is written out here."""

import re
from functools import partial

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from oneshape import ConfigError, DataError, Pipeline, collators, pack_rollouts
from oneshape.sharding.jax import JaxLoader, attention_mask, attention_tables, batch_mask, packed_attention

SPLASH = {"implementation": "splash", "block_size": 128}


def pipeline(length, rows=4, seed=0):
    """One step, with padding and a row of filler."""
    draw, lengths = np.random.default_rng(seed), []
    while sum(lengths) < (rows - 1.9) * length:
        lengths.append(int(draw.integers(2, 0.6 * length)))
    examples = [{"input_ids": draw.integers(1, 50, count)} for count in lengths]
    pipe = Pipeline.from_source(examples, collators.get("causal_lm", length=length), batch_size=rows)
    assert len(pipe) == 1 and not pipe[0]["row_mask"].all()
    return pipe


def trees(length=384):
    draw = np.random.default_rng(0)
    prompts = [draw.integers(1, 50, count).tolist() for count in (100, 30, 140)]
    answers = [[draw.integers(1, 4, draw.integers(5, 70)).tolist() for _ in range(3)] for _ in prompts]
    return pack_rollouts(prompts, answers, length=length, batch_size=2, share_prefixes=True)[0]


def qkv(batch, heads=4, groups=2):
    shape, draw = batch["input_ids"].shape, np.random.default_rng(1)
    return [draw.normal(size=(*shape, count, 16)).astype(np.float32) for count in (heads, groups, groups)]


def with_gradients(attend, *given):
    def run(q, k, v, *rest):
        found, back = jax.vjp(lambda *each: attend(*each, *rest), q, k, v)
        return found, *back(jnp.cos(found))

    return [np.asarray(each) for each in jax.jit(run)(*given)]


def dense(arrays, mask, **options):
    return with_gradients(partial(jax.nn.dot_product_attention, mask=mask, **options), *arrays)


def assert_close(found, expected):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, atol=3e-5)


@pytest.mark.parametrize(
    ("length", "window", "causal", "options"),
    [(384, None, True, SPLASH), (300, 140, True, SPLASH), (300, 50, False, SPLASH), (60, 7, True, {})],
)
def test_values_and_gradients_are_those_of_dense_attention(length, window, causal, options):
    batch = pipeline(length)[0] | ({} if causal else {"mlm_mask": np.zeros((4, length), bool)})
    ids, apart = batch["segment_ids"], np.subtract.outer(np.arange(length), np.arange(length))
    mask = (ids[:, :, None] == ids[:, None]) & (abs(apart) < (window or length)) & (apart >= 0 if causal else True)
    np.testing.assert_array_equal(mask[:, None], attention_mask(ids, causal=causal, window=window))
    found = with_gradients(partial(packed_attention, window=window, scale=0.3, **options), *qkv(batch), batch)
    assert_close(found, dense(qkv(batch), mask[:, None], scale=0.3))


@pytest.mark.parametrize(("window", "options"), [(None, SPLASH), (60, SPLASH), (60, {})])
def test_shared_prefixes(window, options):
    batch = trees()
    found = with_gradients(partial(packed_attention, window=window, **options), *qkv(batch), batch)
    assert_close(found, dense(qkv(batch), batch_mask(batch, window=window)))


@pytest.mark.parametrize("kind", ["examples", "trees"])
def test_tiles_that_nothing_needs_are_not_visited_in_either_pass(kind):
    """A tile that is visited spreads a NaN, even where it is masked."""
    ids, places = np.repeat([[1, 2, 0]], [200, 184, 128], 1), np.arange(512)[None]
    batch = {"input_ids": ids, "segment_ids": ids}
    if kind == "trees":
        ends = np.repeat([[200, 384, 512]], [200, 184, 128], 1)
        batch = {"input_ids": ids, "sequence_ids": ids, "subtree_ends": ends, "position_ids": places}
    q, k, v = qkv(batch)
    v[:, 0] = np.nan
    found, of_q, _, _ = with_gradients(partial(packed_attention, **SPLASH), q, k, v, batch)
    for each in (found, of_q):
        assert np.isnan(each).any((0, 2, 3)).reshape(4, 128).any(1).tolist() == [True, True, False, False]
    q, k, v = qkv(batch)
    q[:, -1] = np.nan
    of_k = with_gradients(partial(packed_attention, **SPLASH), q, k, v, batch)[2]
    assert np.isnan(of_k).any((0, 2, 3)).reshape(4, 128).any(1).tolist() == [False, False, False, True]


@pytest.mark.parametrize(
    ("kind", "zigzag", "options"),
    [
        (AxisType.Auto, False, SPLASH),
        (AxisType.Auto, True, SPLASH | {"partition_spec": P("data", "context", "model")}),
        (AxisType.Auto, True, {}),
        (AxisType.Explicit, False, SPLASH),
        (AxisType.Explicit, True, {}),
    ],
)
def test_on_a_mesh_with_rows_sequence_and_heads_split(kind, zigzag, options):
    mesh = Mesh(np.reshape(jax.devices()[:8], (2, 2, 2)), ("data", "context", "model"), axis_types=(kind,) * 3)
    pipe = pipeline(512)
    (batch,) = JaxLoader(pipe, mesh, P("data", "context"), zigzag=zigzag)
    places = np.asarray(batch["places"])[0] if zigzag else np.arange(512)
    arrays = [
        jax.device_put(each[:, places], NamedSharding(mesh, P("data", "context", "model"))) for each in qkv(batch)
    ]
    expected = [each[:, places] for each in dense(qkv(batch), attention_mask(pipe[0]["segment_ids"], window=200))]
    attend = partial(packed_attention, window=200, **options)
    if kind == AxisType.Auto:
        assert_close(with_gradients(attend, *arrays, batch), expected)
    else:
        with jax.set_mesh(mesh):
            assert_close(with_gradients(attend, *arrays, batch), expected)


@pytest.mark.parametrize(("check", "options"), [(True, {}), (False, SPLASH | {"partition_spec": P("data", "context")})])
def test_within_the_callers_shard_map(check, options):
    mesh, pipe = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("data", "context")), pipeline(256)
    loader = JaxLoader(pipe, mesh, spec := P("data", "context"), zigzag=True)
    (batch,), specs = loader, (spec, spec, spec, {key: each.sharding.spec for key, each in loader.spec.items()})
    places = np.asarray(batch["places"])[0]
    arrays = [each[:, places] for each in qkv(batch)]
    mapped = partial(jax.shard_map, mesh=mesh, in_specs=specs, out_specs=spec, check_vma=check)
    expected = [each[:, places] for each in dense(qkv(batch), attention_mask(pipe[0]["segment_ids"]))]
    assert_close(with_gradients(mapped(partial(packed_attention, **options)), *arrays, batch), expected)
    if not check:
        assert np.isnan(jax.jit(mapped(packed_attention))(*arrays, batch)).all()


def test_layers_share_their_tables_and_new_rows_compile_nothing():
    @jax.jit
    def step(x, batch):
        tables = attention_tables(batch, **SPLASH)
        return jax.lax.scan(lambda x, _: (packed_attention(x, x, x, tables), None), x, length=2)[0]

    for seed in (0, 2):
        batch = pipeline(256, seed=seed)[0]
        x = expected = qkv(batch)[0]
        for _ in range(2):
            expected = jax.nn.dot_product_attention(expected, expected, expected, mask=batch_mask(batch))
        assert_close([step(x, batch)], [expected])
    assert step._cache_size() == 1


@pytest.mark.parametrize("shared", [False, True])
def test_it_lowers_for_a_tpu_on_a_mesh_with_no_square_array(shared):
    sharding = NamedSharding(Mesh(jax.devices()[:2], ("data",)), P("data"))
    keys = ("sequence_ids", "subtree_ends", "position_ids") if shared else ("segment_ids",)
    batch = dict.fromkeys(keys, jax.ShapeDtypeStruct((2, 4096), jnp.int32, sharding=sharding))
    q, k = (jax.ShapeDtypeStruct((2, 4096, heads, 128), jnp.bfloat16, sharding=sharding) for heads in (4, 2))
    gradients = jax.grad(
        lambda *given: packed_attention(*given, implementation="splash").sum().astype(float), (0, 1, 2)
    )
    text = jax.export.export(jax.jit(gradients), platforms=["tpu"])(q, k, k, batch).mlir_module()
    assert text.count("@tpu_custom_call") == 3
    assert max(np.prod([*map(int, each.split("x"))]) for each in re.findall(r"<([\dx]+)x[a-z]", text)) < 4096**2 / 2


def test_what_it_cannot_do_is_refused():
    batch = pipeline(64)[0]
    with pytest.raises(ConfigError, match="window: found 8, but the tables were made without that"):
        packed_attention(*qkv(batch), attention_tables(batch), window=8)
    with pytest.raises(ConfigError, match="implementation"):
        packed_attention(*qkv(batch), batch, implementation="flash")
    with pytest.raises(DataError, match="heads of k and v that divide"):
        packed_attention(*qkv(batch, groups=3), batch)
    with pytest.raises(DataError, match="token_type_ids, so some of its tokens may see later ones"):
        packed_attention(*qkv(batch), batch | {"token_type_ids": batch["segment_ids"]})
