"""What Metal rejects and neither of the emulator's two parses does."""

import re

from tests.support.emulator.translate import buffers

MOST_BUFFERS = 31
TYPE = r"(?:float[234]?|half|bfloat|u?int|u?short|u?long|bool|char|size_t|\w+_t|[A-Z][a-z]*|vec<[^<>]*>)"
SPACE = r"\b(?:device|constant|threadgroup|thread)\b"
FORBIDDEN = {
    r"\blong\s+long\b": "Metal has no long long",
    r"[^\x00-\x7f]": "MLX hands Metal its source as ASCII",
    r"\bgoto\b": "Metal has no goto",
    r"[=(,]\s*\[[^\[\]]*\]\s*[({]": "macOS 14 has no lambdas",
}


def text_faults(source):
    code = re.sub(r"//.*", "", source)
    faults = [reason for pattern, reason in FORBIDDEN.items() if re.search(pattern, code)]
    for declaration in re.finditer(rf"((?:\b\w+ )*\b{TYPE})[*&](?: \w|>|\))", code):
        if not re.search(SPACE, declaration[1]):
            faults.append(f"a pointer or reference needs an address space: {declaration[0]}")
    for name, body in re.findall(r"^\w[^\n(]* (\w+)\([^{;]*\{(.*?)^\}", code, re.MULTILINE | re.DOTALL):
        if re.search(rf"\b{name}\s*[(<]", body):
            faults.append(f"Metal has no recursion: {name}")
    if len(buffers(source)) > MOST_BUFFERS:
        faults.append(f"Metal binds at most {MOST_BUFFERS} buffers")
    return faults
