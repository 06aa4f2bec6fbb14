"""Passes through part of the model, pooled rows, snapshots, and what only a GPU's passes do."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

import kev_convert
from kev_kernels.cpu import CPU
from kev_kernels.metal import METAL
from kev_kernels.ops import OPS
from kev_kernels.tree import Segment, Tree
from kev_mlx.engine import runner as runner_module
from kev_mlx.engine.runner import Runner
from kev_mlx.models import Backbone, DiskEmbedding, embedding
from tests.support import golden
from tests.support.emulator import running_metal

TOKENS = np.random.default_rng(0).integers(0, 250, 40).astype(np.int32)


def converted(dtype="float32", name="qwen35-lora"):
    return kev_convert.resolve(str(golden.checkpoint_folder(name)), base=golden.base_folder(name), dtype=dtype)


def start(route=OPS, dtype="float32"):
    model = converted(dtype)
    return Runner.start(Backbone.from_converted(model), model.head_tensors, getattr(mx, dtype), route)


@pytest.fixture(params=[OPS, CPU, METAL], ids=["ops", "cpu", "metal"])
def runner(request):
    with running_metal():
        yield start(request.param)


def test_the_first_layers_are_the_model_that_ends_there():
    model, tree = converted(), Tree([Segment(TOKENS, None, [3, 39])])
    whole = Backbone.from_converted(model)
    hidden = whole(tree, hidden_after=range(len(whole.layers) + 1)).hidden
    for depth in range(1, len(whole.layers) + 1):
        geometry = replace(model.geometry, layer_types=model.geometry.layer_types[:depth])
        weights = {name: x for name, x in model.weights().items() if name in geometry.tensor_shapes()}
        expected = Backbone(geometry, whole.embed_tokens, weights)(tree).readouts
        np.testing.assert_allclose(whole(tree, depth=depth).readouts, expected, atol=1e-6)
        np.testing.assert_allclose(whole.norm(hidden[depth])[mx.array([3, 39])], expected, atol=1e-4)


@pytest.mark.parametrize("depth", [0, 2, 4])  # no layer; DeltaNet alone; through attention
@pytest.mark.parametrize("cached_by", ["a shallow pass", "a full pass"])
def test_a_mean_is_the_same_however_its_state_was_cut(depth, cached_by, runner):
    expected = runner.backbone(Tree([Segment(TOKENS)]), hidden_after=[depth]).hidden[depth][1:]
    first = Segment(TOKENS[:13], keep=True)
    options = {"depth": depth, "pooled_depths": [depth]}
    prefix = runner.run([first], **options | ({"depth": None} if "full" in cached_by else {})).snapshots()[first]
    second = Segment(TOKENS[13:30], prefix)
    third = Segment(TOKENS[30:], second, keep=True)
    result = runner.run([Segment(TOKENS[::-1]), second, third], **options)
    found = [*(result.sums[node] for node in (prefix, second, third)), result.snapshots()[third].sums]
    for sums, stop in zip(found, (12, 29, 39, 39), strict=True):
        np.testing.assert_allclose(sums[depth] / stop, expected[:stop].mean(0), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("held", "wanted"), [(0, 1), (0, None), (2, 3), (2, None)])
def test_a_shallow_prefix_cannot_be_continued_deeper(held, wanted):
    runner, trunk = start(), Segment(TOKENS, keep=True)
    prefix = runner.run([trunk], depth=held).snapshots()[trunk]
    with pytest.raises(ValueError, match="fewer layers"):
        runner.run([Segment(TOKENS, prefix)], depth=wanted)


@pytest.mark.parametrize(
    ("layer", "projection"),
    [(0, "in_proj_qkv"), (2, "in_proj_qkv"), (3, "k_proj"), (3, "v_proj"), (-1, "k_proj"), (-1, "v_proj")],
)
def test_an_overflow_in_any_layers_state_stops_its_snapshot(layer, projection, runner):
    """Only the last layer's state is checked. Here one value of one row overflows, and no row is read out."""
    chosen = runner.backbone.layers[layer]
    mixer = chosen.get("linear_attn") or chosen.self_attn

    def project(x, *modules, project=runner.route.project):
        outputs = project(x, *modules)
        for module, y in zip(modules, outputs, strict=True):
            if module is mixer[projection]:
                y[-1, -1] = mx.inf
        return outputs

    runner.route = runner.route._replace(project=project)
    result = runner.run([Segment(TOKENS, keep=True)])
    with pytest.raises(OverflowError):
        result.snapshots()


@pytest.mark.parametrize(("rows", "filled"), [(9, 9), (32, 32), (33, 64), (40, 64)])
def test_a_gpus_pass_is_filled_to_whole_tiles_and_gives_the_same(rows, filled, monkeypatch):
    runner, trunk, seen = start(), Segment(TOKENS[: rows - 4], keep=True), []
    segments = [trunk, Segment(TOKENS[:4], trunk, [1, 3])]
    monkeypatch.setattr(runner_module, "on_gpu", lambda: False)
    plain = runner.run(segments, pooled_depths=[2])
    monkeypatch.setattr(runner_module, "on_gpu", lambda: True)
    runner.route = OPS._replace(project=lambda x, *modules: [seen.append(len(x)) or module(x) for module in modules])
    result = runner.run(segments, pooled_depths=[2])
    assert seen[0] == filled
    np.testing.assert_allclose(result.readouts, plain.readouts, atol=1e-4)
    np.testing.assert_allclose(*(each.sums[trunk][2] / (rows - 5) for each in (result, plain)), atol=1e-4)
    assert result.snapshots()[trunk].length == rows - 4


class CountedTable:
    def __init__(self, rows):
        self.rows, self.shape, self.dtype, self.reads = rows, rows.shape, rows.dtype, []

    def __getitem__(self, tokens):
        self.reads += tokens.tolist()
        return self.rows[tokens]


def test_a_pass_reads_only_the_embeddings_that_were_not_prefetched(monkeypatch):
    monkeypatch.setattr(embedding, "CACHED_ROWS", 16)
    table = CountedTable(np.arange(200, dtype=np.float16).reshape(100, 2))
    embed, tokens = DiskEmbedding(table), np.array([0, 7, 3, 7, 19, 99], np.int32)  # 3, 19 and 99 share a slot
    embed.prefetch(tokens)
    assert sorted(table.reads) == [0, 3, 7]
    table.reads.clear()
    np.testing.assert_array_equal(embed(tokens), table.rows[tokens])
    assert table.reads == [19, 99]
    embed.prefetch(tokens[4:])
    np.testing.assert_array_equal(embed(tokens), table.rows[tokens])
