"""Turns the Metal text that MLX generates into C++ with an entry point."""

import itertools
import re

ATTRIBUTES = {
    "thread_position_in_grid": "in_grid",
    "thread_position_in_threadgroup": "in_threadgroup",
    "threadgroup_position_in_grid": "threadgroup",
    "threadgroups_per_grid": "threadgroups",
    "thread_index_in_threadgroup": "index",
    "simdgroup_index_in_threadgroup": "simdgroup",
    "thread_index_in_simdgroup": "lane",
}
PARAMETER = re.compile(r"^  (?P<type>.+) (?P<name>\w+) \[\[(?P<attribute>\w+)(\(\d+\))?\]\]", re.MULTILINE)
INSTANTIATION = re.compile(r"^template \[\[host_name.*decltype\((.*)\).*;$", re.MULTILINE)
THREADGROUP_ARRAY = re.compile(r"\bthreadgroup (\w+) (\w+)((?:\[[^\]]+\])+);")


def buffers(source):
    """The type and name of each buffer argument, in order."""
    return [(p["type"], p["name"]) for p in PARAMETER.finditer(source) if p["attribute"] == "buffer"]


def translate(source):
    """Line numbers are kept, so a fault's line is one of the text that MLX prints with `verbose=True`."""
    instantiation = INSTANTIATION.search(source)
    function = instantiation[1] if instantiation else re.search(r"\[\[kernel\]\] void (\w+)", source)[1]
    arguments = ", ".join(_argument(index, parameter) for index, parameter in enumerate(PARAMETER.finditer(source)))

    # A macro could not tell a threadgroup array from a pointer to one, so the runtime is asked for its storage.
    numbers = itertools.count()
    text = THREADGROUP_ARRAY.sub(
        lambda m: (
            f"typedef {m[1]} {m[2]}_t{m[3]}; threadgroup {m[2]}_t& {m[2]} = *(threadgroup {m[2]}_t*)"
            f"emu_threadgroup_array({next(numbers)}, sizeof({m[2]}_t), sizeof({m[1]}));"
        ),
        INSTANTIATION.sub("", source),
    )
    text = re.sub(r"\[\[\w+(\(\d+\))?\]\]|#include <metal_\w+>|_Pragma\(\"clang loop .*\"\)", "", text)
    return f"""{text}
#undef threadgroup
extern "C" __attribute__((no_sanitize("thread"))) void emu_entry(const unsigned long* buffers) {{
  EmuPosition at;
  emu_position(&at);
  {function}({arguments});
}}
"""


def _argument(index, parameter):
    kind = parameter["type"]
    if parameter["attribute"] == "buffer":
        return f"*({kind[:-1]}*)buffers[{index}]" if kind.endswith("&") else f"({kind})buffers[{index}]"
    field = f"at.{ATTRIBUTES[parameter['attribute']]}"
    return f"uint3{{{field}[0], {field}[1], {field}[2]}}" if kind == "uint3" else field
