import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import kev_convert
from kev_convert.formats.tensors import open_tensors, write_tensors
from kev_convert.formats.torch_file import read_torch_file, write_torch_file
from tests.support.golden import base_folder, checkpoint_folder


@dataclass
class Copy:
    """A golden checkpoint and its base, which a test may change."""

    folder: Path
    base: Path

    @classmethod
    def of(cls, name, parent):
        folder, base = parent / name, parent / f"{name}-base"
        return cls(shutil.copytree(checkpoint_folder(name), folder), shutil.copytree(base_folder(name), base))

    def resolve(self, **options):
        return kev_convert.resolve(str(self.folder), **{"base": self.base, "dtype": "float32"} | options)

    def convert(self, out, **options):
        return kev_convert.convert(str(self.folder), out, **{"base": self.base, "dtype": "float32"} | options)

    def open(self):
        return kev_convert.open_checkpoint(str(self.folder), base=self.base)

    def edit_head(self, **entries):
        write_torch_file(self.folder / "head.pt", read_torch_file(self.folder / "head.pt") | entries)

    def edit_adapter(self, change):
        edit_tensors(self.folder / "adapter_model.safetensors", change)


def edit_json(path, **entries):
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def edit_tensors(path, change):
    tensors = {name: tensor.read() for name, tensor in open_tensors([path]).items()}
    change(tensors)
    write_tensors(path, tensors)


def zero_some(path):
    """In place, with the same size and modification time."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.write(bytes(before.st_size // 8))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def same_tensors(first, second):
    return first.stored.keys() == second.stored.keys() and all(
        np.array_equal(tensor.read(), second.stored[name].read()) for name, tensor in first.stored.items()
    )


def start(*arguments, setup="", **options):
    """The command line, in a process of its own. `setup` runs there first."""
    command = [sys.executable, "-c", f"{setup}\nfrom kev_mlx.cli import main; main()", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def run(*arguments, **options):
    process = start(*arguments, **options)
    try:
        output, errors = process.communicate(timeout=120)
    finally:
        process.kill()
    assert "Traceback" not in errors, errors
    return subprocess.CompletedProcess(arguments, process.returncode, output, errors)
