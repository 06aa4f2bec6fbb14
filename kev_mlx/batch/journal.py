"""Every answer that a batch has had, and a checksum of each piece of output that it has written.

Each run writes its output afresh, and asks only what is not here. So an interrupted run, a grown input and new
thresholds are one case. The checksums show whether somebody has edited the output, which must not then be replaced.
"""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, BinaryIO
from zlib import crc32

from kev_convert.files import restrict
from kev_mlx.errors import KevError

# The exclusive lock keeps a second batch out. A commit to the log survives a kill without waiting for the disk.
SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA secure_delete = ON;
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS answers (request TEXT UNIQUE, response TEXT);
CREATE TABLE IF NOT EXISTS pieces (size INTEGER, checksum INTEGER);
COMMIT;
"""


def journal_file(out: Path) -> Path:
    return out.with_name(f"{out.name}.job.db")


class Journal:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self.mark_earlier()

    def mark_earlier(self) -> None:
        """Count every answer stored so far as the work of an earlier run."""
        self.earlier: int = self._database.execute("SELECT coalesce(max(rowid), 0) FROM answers").fetchone()[0]

    def find(self, request: str) -> dict[str, Any] | None:
        """The response that an earlier run had."""
        query = "SELECT response FROM answers WHERE request = ? AND rowid <= ?"
        found = self.earlier and self._database.execute(query, (request, self.earlier)).fetchone()
        return json.loads(found[0]) if found else None

    def add(self, request: str, response: dict[str, Any]) -> None:
        self._database.execute("INSERT OR IGNORE INTO answers VALUES (?, ?)", (request, json.dumps(response)))

    def add_piece(self, piece: bytes) -> None:
        self._database.execute("INSERT INTO pieces VALUES (?, ?)", (len(piece), crc32(piece)))

    def wrote(self, file: BinaryIO) -> bool:
        """Whether the file holds the pieces, or a beginning of them."""
        size = 0
        for size, checksum in self._database.execute("SELECT size, checksum FROM pieces ORDER BY rowid"):
            if len(piece := file.read(size)) < size:
                return not piece.endswith((b"\r\n", b"}\n"))  # torn, and not a record that was edited shorter
            if crc32(piece) != checksum:
                return False
        # A finished run ends with an empty piece. An unfinished one may have lost its last pieces to a power cut.
        return size > 0 or not file.read(1)

    def forget_pieces(self) -> None:
        self._database.execute("DELETE FROM pieces")

    def forget_answers(self) -> None:
        self._database.execute("DELETE FROM answers")
        self.earlier = 0

    def commit(self) -> None:
        self._database.commit()


@contextmanager
def open_journal(out: Path, sources: Iterable[Path]) -> Iterator[Journal]:
    (path := journal_file(out)).touch()
    restrict(path, sources)
    try:
        with closing(sqlite3.connect(path, timeout=0)) as database:
            database.executescript(SCHEMA)
            yield Journal(database)
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise KevError(f"Another batch is writing {out} now.") from None
        raise KevError(f"Cannot use {path}, which keeps this batch's answers: {error}.") from None
