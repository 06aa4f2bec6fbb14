"""From the command's options to what will run, and notes on what is left out. Bad options are refused here."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from math import gcd
from shutil import which
from typing import NamedTuple

from kev_bench.contenders import LLAMA_CPP, MLX_LM, PYTORCH, baseline_dtype
from kev_bench.llama_cpp import PROGRAM
from kev_bench.model import BenchModel, first_layers
from kev_bench.workloads import SHORT_WORKLOADS, WORKLOADS
from kev_convert import RELEASES, Converted, Geometry, Precision, default_dtype, memory_needed, usable_memory
from kev_convert.store.budget import gigabytes, weight_bytes
from kev_kernels.device import on_gpu
from kev_mlx.errors import KevError

PREDECESSORS = {"0.8b": "0.6b", "4b": "4b-qwen3", "9b": "8b"}
LAYER_PERIOD = 4  # Qwen3.5: three DeltaNet layers, then attention
BASELINES = (MLX_LM, PYTORCH, LLAMA_CPP)
REQUIREMENTS = {
    PYTORCH: "PyTorch in this environment: pip install torch",
    LLAMA_CPP: f"{PROGRAM} on the PATH, and pip install gguf",
}
GPU_REPEATS, CPU_REPEATS = 5, 3


@dataclass
class BenchOptions:
    """An empty value leaves the choice to the machine. A name may be several, with commas between them."""

    sizes: Sequence[str] = ()
    workloads: Sequence[str] = ()
    baselines: Sequence[str] = ()
    layers: str | None = None
    repeats: int | None = None
    dtype: str | None = None
    scaling: bool = False
    training: bool = False  # in place of the workloads

    def __post_init__(self) -> None:
        self.sizes = _names("--sizes", self.sizes, RELEASES)
        self.workloads = _names("--workloads", self.workloads, WORKLOADS)
        installed = [name for name in BASELINES if _is_installed(name)]
        self.baselines = _names("--baselines", self.baselines, installed, *REQUIREMENTS, "none")
        if self.training:
            if self.workloads or set(self.baselines) & set(REQUIREMENTS):
                raise KevError("--training times a `standard` record beside mlx-lm: drop --workloads and the others.")
            self.workloads, self.baselines = ["standard"], self.baselines or [MLX_LM]
        if "none" in self.baselines and len(self.baselines) > 1:
            raise KevError("--baselines cannot be both none and an engine.")
        for name in REQUIREMENTS:
            if name in self.baselines and name not in installed:
                raise KevError(f"The {name} baseline needs {REQUIREMENTS[name]}")
        layers = self.layers
        if layers not in (None, "all") and not (layers.isdecimal() and int(layers) and int(layers) % LAYER_PERIOD == 0):
            raise KevError(f"--layers must be all or a multiple of {LAYER_PERIOD}, Qwen3.5's period, not {layers!r}.")


class ModelPlan(NamedTuple):
    name: str
    whole: Geometry
    geometry: Geometry  # as it is run
    workloads: Sequence[str] = ()
    converted: Converted | None = None  # None: random weights

    def load(self, dtype: str) -> BenchModel:
        if self.converted:
            return BenchModel.converted(self.converted).cut(len(self.geometry.layer_types))
        return BenchModel.random(self.geometry, dtype)


@dataclass
class BenchPlan:
    dtype: str
    repeats: int
    baselines: list[str]
    models: list[ModelPlan] = field(default_factory=list)
    generations: list[tuple[ModelPlan, ModelPlan]] = field(default_factory=list)  # Qwen3.5, then Qwen3
    notes: list[str] = field(default_factory=list)


def make_plan(options: BenchOptions, converted: Converted | None = None) -> BenchPlan:
    precision = converted.manifest.precision if converted else Precision(options.dtype or default_dtype())
    plan = BenchPlan(precision.dtype, options.repeats or (GPU_REPEATS if on_gpu() else CPU_REPEATS), [])
    plan.baselines = _baselines(options, precision, plan.notes)
    layers = None if options.layers in (None, "all") else int(options.layers)
    if not (options.layers or converted or on_gpu()):
        layers = LAYER_PERIOD
        plan.notes.append(f"Left out for time on a CPU: all but {layers} layers (`--layers all` runs them).")

    if converted:
        geometries = {converted.manifest.source: converted.geometry}
    else:
        geometries = {size: RELEASES[size].geometry for size in options.sizes or PREDECESSORS}
    if not (options.sizes or converted or on_gpu()):
        geometries = {"0.8b": geometries["0.8b"]}
        plan.notes.append("Left out for time on a CPU: every size but 0.8b (`--sizes 4b,9b` runs them).")

    for name, whole in geometries.items():
        geometry = first_layers(whole, layers)
        needed = _memory_with_baselines(geometry, precision, plan.baselines)
        shortage = f"{name} needs {gigabytes(needed)} with its baselines, and there is {gigabytes(usable_memory())}"
        if needed <= usable_memory():
            plan.models.append(ModelPlan(name, whole, geometry, _workloads(options, name, plan), converted))
        elif options.sizes or not plan.models:
            raise KevError(f"{shortage}. Use fewer --layers or --baselines, or a smaller model.")
        else:
            plan.notes.append(f"Left out for memory: {shortage} (try `--sizes {name} --baselines none`).")
        if not converted and name in PREDECESSORS and "standard" in (options.workloads or WORKLOADS):
            pair = _generation(name, layers)
            if all(memory_needed(model.geometry, precision) <= usable_memory() for model in pair):
                plan.generations.append(pair)
    return plan


def _names(option: str, given: Sequence[str], known: Collection[str], *others: str) -> list[str]:
    names = [name.strip().lower() for value in given for name in value.split(",")]
    for name in names:
        if name not in (*known, "all", *others):
            raise KevError(f"{option} takes {', '.join(dict.fromkeys([*known, *others]))} or all, not {name!r}.")
    return list(dict.fromkeys(each for name in names for each in (known if name == "all" else [name])))


def _is_installed(baseline: str) -> bool:
    if baseline == LLAMA_CPP:
        return bool(which(PROGRAM) and find_spec("gguf"))
    return baseline == MLX_LM or bool(find_spec("torch") and find_spec("transformers"))


def _baselines(options: BenchOptions, precision: Precision, notes: list[str]) -> list[str]:
    names = []
    for name in options.baselines or BASELINES:
        if name in REQUIREMENTS and not _is_installed(name):
            notes.append(f"Left out: the {name} baseline, which needs {REQUIREMENTS[name]}.")
        elif name in REQUIREMENTS and precision.bits:
            notes.append(f"Left out: the {name} baseline, which cannot run these quantized weights.")
        elif name != "none":
            names.append(name)
    return names


def _workloads(options: BenchOptions, name: str, plan: BenchPlan) -> Sequence[str]:
    """The workloads for one size. By default the long ones run only on a GPU, on the first size or the named ones."""
    if options.workloads or (on_gpu() and (options.sizes or not plan.models)):
        return options.workloads or list(WORKLOADS)
    others = ", ".join(workload for workload in WORKLOADS if workload not in SHORT_WORKLOADS)
    plan.notes.append(f"Left out for time on {name}: {others} (`--workloads all` runs them).")
    return SHORT_WORKLOADS


def _memory_with_baselines(geometry: Geometry, precision: Precision, baselines: list[str]) -> int:
    theirs = Precision(baseline_dtype(precision.dtype), precision.bits)
    copies = len(baselines) - (MLX_LM in baselines and theirs == precision)  # in our type, mlx-lm shares our arrays
    return memory_needed(geometry, precision) + copies * weight_bytes(geometry, theirs)


def _generation(size: str, layers: int | None) -> tuple[ModelPlan, ModelPlan]:
    """A model and its predecessor, cut to the same share of their depths: the least that keeps `layers` layers."""
    new, old = (RELEASES[name].geometry for name in (size, PREDECESSORS[size]))
    depths = len(new.layer_types), len(old.layer_types)
    parts = gcd(depths[0] // LAYER_PERIOD, depths[1])
    taken = parts if layers is None else -(-layers * parts // depths[0])
    return (
        ModelPlan(size, new, first_layers(new, depths[0] * taken // parts)),
        ModelPlan(PREDECESSORS[size], old, first_layers(old, depths[1] * taken // parts)),
    )
