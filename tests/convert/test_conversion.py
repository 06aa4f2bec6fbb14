import json
import subprocess
import sys
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

import kev_convert
import kev_mlx
from kev_convert import RELEASES, CheckpointError, Precision, RandomModel, geometry_config
from kev_convert.converted import mlx_lm_prefix
from kev_convert.embedding import EmbeddingFile
from kev_convert.formats.config import read_geometry
from kev_convert.formats.precision import quantize
from kev_convert.formats.tokenizer import read_tokenizer
from kev_kernels.tree import Segment, Tree
from kev_mlx.models import Backbone
from tests.convert.support import Copy, edit_json, same_tensors
from tests.support import golden
from tests.support.golden import CHECKPOINTS, HYBRID

UP = "layers.0.mlp.up_proj"


def hidden_states(converted, tokens):
    backbone = Backbone.from_converted(converted)
    return np.array(backbone(Tree([Segment(np.array(tokens, np.int32), None, range(len(tokens)))]))[0])


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_converted_folder_gives_the_recorded_answers_without_its_source(name, tmp_path):
    copy = Copy.of(name, tmp_path)
    manifest, recorded = copy.convert(tmp_path / "out").manifest, golden.MANIFEST[name]
    assert (manifest.base, manifest.base_revision) == (recorded["base"], recorded["base_revision"])
    assert (manifest.temperature, manifest.lora) == (recorded["temperature"], recorded["lora_rank"])
    assert (tmp_path / "out/tokenizer.json").read_bytes() == (copy.folder / "tokenizer.json").read_bytes()
    copy.folder.rename(tmp_path / "gone")
    copy.base.rename(tmp_path / "also gone")
    case = golden.cases(name)["mixed-three-types"]
    [actual] = golden.probabilities(kev_mlx.load((tmp_path / "out").rename(tmp_path / "moved")), case["request"])
    np.testing.assert_allclose(actual, golden.recorded_probabilities(case), atol=1e-4)


@pytest.mark.parametrize(("name", "bits"), [*((name, None) for name in CHECKPOINTS), (HYBRID[0], 6), ("qwen2-lora", 8)])
def test_mlx_lm_opens_a_converted_folder_and_agrees(name, bits, tmp_path):
    from mlx_lm.utils import load_model

    converted = Copy.of(name, tmp_path).resolve(bits=bits)
    [recorded] = golden.cases(name)["noul-minimal"]["passes"]
    tokens = recorded["state_ids"] + recorded["branches"][0]["ids"]
    theirs = load_model(converted.folder)[0].model(mx.array([tokens]))[0]
    np.testing.assert_allclose(hidden_states(converted, tokens), np.array(theirs), atol=2e-4)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_only_matmul_operands_are_narrowed_and_they_are_rounded_once(dtype, lora):
    wide, narrow = lora.resolve(), lora.resolve(dtype=dtype)
    for name, array in narrow.weights().items():
        assert array.dtype == (getattr(mx, dtype) if array.ndim == 2 else mx.float32)
        assert mx.array_equal(array, mx.array(wide.read(name)).astype(array.dtype)), name
    assert isinstance(narrow.embedding(), EmbeddingFile)
    assert narrow.embedding().dtype.name == dtype
    assert {array.dtype.name for array in narrow.head_tensors.values()} == {"float32"}


def test_projection_biases_take_the_type_of_their_matrix(tmp_path):
    weights = Copy.of("qwen2-lora", tmp_path).resolve(dtype="float16").weights()
    assert weights["layers.0.self_attn.q_proj.bias"].dtype == mx.float16


@pytest.mark.parametrize("bits", [8, 6, 4])
def test_quantizing_is_mlxs_and_spares_the_gates_and_the_embedding(bits, lora):
    quantized = lora.resolve(bits=bits)
    expected = mx.quantize(mx.array(lora.open().read(f"{UP}.weight")), 64, bits, stream=mx.cpu)
    for part, array in zip(["weight", "scales", "biases"], expected, strict=True):
        np.testing.assert_array_equal(quantized.stored[f"{UP}.{part}"].read(), np.array(array))
    for name in ["embed_tokens", "layers.0.linear_attn.in_proj_a", "layers.0.linear_attn.in_proj_b"]:
        assert quantized.stored[f"{name}.weight"].dtype == np.float32


@pytest.mark.parametrize("bits", [8, 6, 4])
def test_quantizing_awkward_groups_is_mlxs_and_does_not_call_it(bits, lora, monkeypatch):
    noise = np.random.default_rng(0).normal(size=(40, 192))
    rows = [noise * size for size in (1e-30, 1e-8, 1e-6, 1, 1e30)]
    rows += [abs(noise), -abs(noise), noise + 1000, noise.round(), np.sign(noise)]
    rows += [noise * 0 + constant for constant in (0, 3, -3)]
    values = np.concatenate(rows).astype(np.float32)
    expected = mx.quantize(mx.array(values), 64, bits, stream=mx.cpu)
    assert [ours.tobytes() for ours in quantize(values, bits)] == [np.array(part).tobytes() for part in expected]
    monkeypatch.delattr(mx, "array")  # a server converts on a thread that must not use MLX
    assert lora.resolve(bits=bits).manifest.bits == bits


@pytest.mark.parametrize("bits", [None, 6])
def test_small_blocks_and_many_shards_give_the_same_tensors(bits, lora, tmp_path, monkeypatch):
    whole = lora.resolve(bits=bits)
    monkeypatch.setattr("kev_convert.formats.tensors.BLOCK_VALUES", 1500)
    monkeypatch.setattr("kev_convert.formats.tensors.SHARD_BYTES", 100_000)
    pieces = lora.convert(tmp_path / "out", bits=bits)
    assert len(list(pieces.folder.glob("model-*.safetensors"))) > 3
    for name, array in pieces.weights().items():
        np.testing.assert_allclose(np.array(array), whole.stored[name].read(), rtol=1e-6, atol=1e-7)
    np.testing.assert_array_equal(pieces.embedding(), whole.embedding())


def test_converting_a_converted_folder_does_not_add_the_norms_one_again(lora, tmp_path):
    first = lora.convert(tmp_path / "first")
    assert same_tensors(kev_convert.convert(str(first.folder), tmp_path / "second"), first)
    assert same_tensors(kev_convert.resolve(str(first.folder), dtype="float16"), lora.resolve(dtype="float16"))
    assert same_tensors(kev_convert.resolve(str(first.folder), bits=8), lora.resolve(bits=8))


def test_widening_a_narrow_copy_is_said_every_time(lora, tmp_path, capsys):
    narrow = lora.convert(tmp_path / "narrow", dtype="float16")
    assert kev_convert.resolve(str(narrow.folder)).folder == narrow.folder
    assert "rounding" not in capsys.readouterr().err
    for _ in range(2):
        assert kev_convert.resolve(str(narrow.folder), dtype="float32").manifest.dtype == "float32"
        assert "come from a float16 copy" in capsys.readouterr().err


def test_the_cache_never_widens_its_own_narrow_copy(lora):
    lora.resolve(dtype="float16")
    np.testing.assert_array_equal(lora.resolve().read(f"{UP}.weight"), lora.open().read(f"{UP}.weight"))


def test_a_quantized_folder_changes_type_but_not_bits(lora, tmp_path):
    eight = lora.convert(tmp_path / "eight", dtype="float16", bits=8)
    wide = kev_convert.resolve(str(eight.folder), dtype="float32")
    assert wide.manifest.precision == Precision("float32", 8)
    assert same_tensors(wide, eight)
    with pytest.raises(CheckpointError, match="quantized to 8 bits"):
        kev_convert.resolve(str(eight.folder), bits=4)


def test_lora_scale_scales_the_update_and_has_its_own_conversion(lora, full, tmp_path, monkeypatch):
    name, merged = f"{UP}.weight", lora.convert(tmp_path / "merged")
    before, after = lora.open().backbone.read(name), lora.resolve().read(name)
    monkeypatch.setenv("KEV_LORA_SCALE", "0.5")
    np.testing.assert_allclose(lora.resolve().read(name), (before + after) / 2, atol=1e-7)
    with pytest.raises(CheckpointError, match=r"KEV_LORA_SCALE .* full weights"):
        full.resolve()
    with pytest.raises(CheckpointError, match=r"KEV_LORA_SCALE .* already merged"):
        kev_convert.resolve(str(merged.folder))
    monkeypatch.setenv("KEV_LORA_SCALE", "half")
    with pytest.raises(CheckpointError, match="KEV_LORA_SCALE is 'half'"):
        lora.resolve()


def test_rslora_divides_by_the_root_of_the_rank(lora):
    assert lora.open().adapter.scale == 2
    edit_json(lora.folder / "adapter_config.json", use_rslora=True)
    assert lora.open().adapter.scale == 8


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_missing_tokenizer_is_repaired_from_the_bases(name, tmp_path):
    copy = Copy.of(name, tmp_path)
    trained, raw = read_tokenizer(copy.folder), read_tokenizer(copy.base)
    (copy.folder / "tokenizer.json").unlink()
    repaired = copy.resolve().tokenizer()
    cases = golden.cases(name)
    texts = [cases[case]["passes"][0]["state_text"] for case in ["thai", "hindi", "unescaped-added-tokens"]]

    def ids(tokenizer):
        return [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]

    assert ids(repaired) == ids(trained)
    assert repaired.get_vocab() == trained.get_vocab()
    assert name == "qwen2-lora" or ids(raw) != ids(trained)


def test_a_tokenizer_saved_with_padding_and_truncation_does_neither(lora):
    tokenizer = read_tokenizer(lora.folder)
    expected = tokenizer.encode("one two three four").ids
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=50)
    tokenizer.save(str(lora.folder / "tokenizer.json"))
    assert lora.resolve().tokenizer().encode("one two three four").ids == expected


@pytest.mark.parametrize("name", RELEASES)
def test_the_table_of_releases_matches_the_real_configs(name, shared):
    release = RELEASES[name]
    config = json.loads((shared / "configs" / f"{release.base.partition('/')[2]}.json").read_text())
    assert read_geometry(config) == release.geometry


@pytest.mark.parametrize("name", RELEASES)
def test_tensor_names_and_shapes_are_mlx_lms_at_every_real_size(name):
    from mlx.utils import tree_flatten
    from mlx_lm.utils import _get_classes

    geometry = RELEASES[name].geometry
    config = geometry_config(geometry)
    assert read_geometry(config) == geometry
    model, arguments = _get_classes(config)
    theirs = {name: array.shape for name, array in tree_flatten(model(arguments.from_dict(config)).parameters())}
    assert theirs == {mlx_lm_prefix(geometry) + name: shape for name, shape in geometry.tensor_shapes().items()}


@pytest.mark.parametrize("name", RELEASES)
def test_stored_names_and_shapes_are_transformers_for_the_real_configs(name, shared):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from kev_convert.backbone import stored_shapes

    release = RELEASES[name]
    config = transformers.AutoConfig.from_pretrained(shared / "configs" / f"{release.base.partition('/')[2]}.json")
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config.get_text_config())
    assert {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()} == stored_shapes(release.geometry)


@pytest.mark.parametrize("name", ["qwen35-lora", "qwen2-lora"])
def test_a_random_model_is_the_same_in_memory_and_on_disk(name, tmp_path, monkeypatch):
    source = Copy.of(name, tmp_path).open()
    model = RandomModel(replace(source.geometry, mlp_size=67), seed=3)
    with monkeypatch.context() as patch:
        patch.setattr("kev_convert.formats.tensors.BLOCK_VALUES", 1000)
        folder = model.write(tmp_path / "random", source.tokenizer())
    converted = kev_convert.resolve(str(folder), dtype="bfloat16", bits=8)
    for part, values in converted.manifest.precision.blocks(model):
        np.testing.assert_array_equal(values, converted.stored[part].read())
    np.testing.assert_equal(dict(model.head_tensors), converted.head_tensors)
    np.testing.assert_array_equal(model.embedding("bfloat16"), converted.embedding())
    assert 0.5 < hidden_states(converted, list(range(20))).std() < 2


def test_a_converted_model_starts_without_heavy_imports(lora):
    lora.resolve()
    code = (
        f"import sys, kev_convert; kev_convert.resolve({str(lora.folder)!r}, base={str(lora.base)!r}, dtype='float32');"
        "assert not {'huggingface_hub', 'mlx_lm', 'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
