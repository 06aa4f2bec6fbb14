"""Long text in pieces that tokenize as the whole does. The tokenizer takes about 250 bytes a token while it works."""

import re
from collections.abc import Iterator

PIECE = 2**13  # characters, at least
LONGEST_PIECE = 2**17
# Qwen's tokenizers split words before they merge bytes: always after a digit, and between a letter and these marks.
WORD_END = re.compile(r"(?<=[0-9])|(?<=[^\W_])(?=[ \n,.，。])")


def pieces(text: str) -> Iterator[str]:
    """Cut the text at the ends of words. A cut can change a token only in a word longer than `LONGEST_PIECE`."""
    start = 0
    while start < len(text):
        found = WORD_END.search(text, start + PIECE, start + LONGEST_PIECE)
        stop = found.start() if found else start + LONGEST_PIECE
        yield text[start:stop]
        start = stop
