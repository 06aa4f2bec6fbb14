"""A random checkpoint in the layout of a release: `python -m kev_bench.release 0.8b FOLDER`."""

from argparse import ArgumentParser
from pathlib import Path

from kev_bench.model import word_tokenizer
from kev_convert import RELEASES, CheckpointError, Geometry, RandomModel


def write_random_release(geometry: Geometry, folder: Path) -> Path:
    """A base, an adapter, a head and a tokenizer, all of full size. Returns the checkpoint's folder."""
    return RandomModel(geometry).write(folder, word_tokenizer(geometry.vocab_size))


if __name__ == "__main__":
    parser = ArgumentParser("python -m kev_bench.release", description="Write FOLDER/checkpoint and FOLDER/base.")
    parser.add_argument("size", choices=RELEASES)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    try:
        print(write_random_release(RELEASES[arguments.size].geometry, arguments.folder))
    except (CheckpointError, OSError) as error:
        parser.exit(1, f"{error}\n")
