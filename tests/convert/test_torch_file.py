import collections
import pickle
import random
import zipfile

import numpy as np
import pytest

from kev_convert import CheckpointError
from kev_convert.formats.head import read_head
from kev_convert.formats.torch_file import read_torch_file, write_torch_file
from tests.support.golden import checkpoint_folder


def archive(path, program, storage=b""):
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("any name/data.pkl", program)
        file.writestr("any name/data/0", storage)
    return path


def tensor_program(offset, shape, strides, kind="Float"):
    """In pickle's text protocol, as saved from a GPU."""
    shape, strides = ("(" + "".join(f"I{number}\n" for number in numbers) + "t" for numbers in (shape, strides))
    storage = f"(Vstorage\nctorch\n{kind}Storage\nV0\nVcuda:0\nI12\ntQ"
    return f"ctorch._utils\n_rebuild_tensor_v2\n({storage}I{offset}\n{shape}{strides}I00\nNtR.".encode()


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_global_outside_the_allow_list_is_refused_by_name_and_never_called(protocol, tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    with pytest.raises(CheckpointError, match=r"io\.open'.*allow-list"):
        read_torch_file(archive(tmp_path / "head.pt", pickle.dumps({"args": Touch()}, protocol)))
    assert not (tmp_path / "touched").exists()


def test_a_pickle_cannot_change_an_allowed_class(tmp_path):
    read_torch_file(archive(tmp_path / "head.pt", b"ccollections\nCounter\n(N(Vmarked\nI1\ndtb."))
    assert not hasattr(collections.Counter, "marked")


@pytest.mark.parametrize(("kind", "dtype"), [("Float", "float32"), ("BFloat16", "bfloat16"), ("Long", "int64")])
def test_offset_and_strides_are_respected(kind, dtype, tmp_path):
    path = archive(tmp_path / "head.pt", tensor_program(1, (2, 3), (1, 4), kind), np.arange(12).astype(dtype).tobytes())
    assert read_torch_file(path).tolist() == [[1, 5, 9], [2, 6, 10]]


@pytest.mark.parametrize("view", [(11, (2,), (1,)), (0, (4,), (4,)), (0, (2,), (-1,)), (-1, (1,), (1,))])
@pytest.mark.parametrize("storage", [bytes(48), b""])
def test_a_view_outside_its_storage_is_refused(view, storage, tmp_path):
    with pytest.raises(CheckpointError, match="damaged"):
        read_torch_file(archive(tmp_path / "head.pt", tensor_program(*view), storage))


def test_a_flipped_bit_is_refused_or_harmless(tmp_path):
    original = checkpoint_folder("qwen35-lora") / "head.pt"
    data, expected, generator = original.read_bytes(), read_head(original), random.Random(0)
    refusals = 0
    for place in [*generator.sample(range(len(data)), 20), *generator.sample(range(len(data) - 900, len(data)), 60)]:
        (tmp_path / "head.pt").write_bytes(data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :])
        try:
            np.testing.assert_equal(vars(read_head(tmp_path / "head.pt")), vars(expected))
        except CheckpointError:
            refusals += 1
    assert refusals >= 20


PLAIN = {"set": {1, 2}, "bytes": b"\xff", "array": bytearray(b"a"), "complex": 1j, "nest": [(), {3: None}, "é", 2**70]}


def test_what_is_written_is_read_back(tmp_path):
    tensors = {"strided": np.arange(6, dtype=np.float32).reshape(2, 3).T, "scalar": np.array(3), "none": np.zeros(0)}
    write_torch_file(tmp_path / "head.pt", PLAIN | tensors | {"numpy": np.float32(0.5), "path": tmp_path})
    np.testing.assert_equal(
        read_torch_file(tmp_path / "head.pt"), PLAIN | tensors | {"numpy": 0.5, "path": str(tmp_path)}
    )


def test_torch_opens_what_is_written(tmp_path):
    torch = pytest.importorskip("torch")
    matrix = np.arange(6, dtype=np.float32).reshape(2, 3).T
    write_torch_file(tmp_path / "head.pt", PLAIN | {"matrix": matrix})
    saved = torch.load(tmp_path / "head.pt", weights_only=True)
    np.testing.assert_array_equal(saved.pop("matrix").numpy(), matrix)
    assert saved == PLAIN


@pytest.mark.filterwarnings("ignore")
def test_every_dense_type_and_container_that_torch_saves_is_read(tmp_path):
    torch = pytest.importorskip("torch")
    values = torch.tensor([[1.0, 2, 4], [4, 1, 2]])
    names = "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 uint16 uint32 uint64 complex64 complex128"
    names += " float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"
    tensors = {name: values.to(getattr(torch, name)).T[1:] for name in names.split()}
    tensors["parameter"], tensors["negated"] = torch.nn.Parameter(values.T[1:]), torch._neg_view(-values.T[1:])
    tensors["with attributes"], tensors["parameter with attributes"] = values.T[1:], torch.nn.Parameter(values.T[1:])
    tensors["with attributes"].note = tensors["parameter with attributes"].note = "x"
    other = PLAIN | {"counter": collections.Counter("aab"), "size": values.shape}
    labels = [torch.bfloat16, torch.device("cuda", 1), torch.strided, values.bool(), values.to(torch.complex32)]
    torch.save((tensors, other, labels), tmp_path / "head.pt")
    torch.load(tmp_path / "head.pt", weights_only=True)
    read_tensors, read_other, read_labels = read_torch_file(tmp_path / "head.pt")
    for name in tensors:
        assert read_tensors[name].tolist() == [[2, 1], [4, 2]], name
    assert read_other == other
    assert read_labels[:3] == ["torch.bfloat16", "cuda:1", "torch.strided"]
