"""Kev decision models on MLX.

import kev_mlx
kev = kev_mlx.load("4b")
kev.decide("I was charged twice.", {"billing": {"type": "noul", "instructions": "Is this about billing?"}})
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kev_mlx.errors import CheckpointError, KevError, ModelError, RequestError
from kev_mlx.machine import prepare_for_mlx, require_mlx

if TYPE_CHECKING:
    from kev_mlx.batch.run import BatchResult, answer_file
    from kev_mlx.calibration.choosing import Calibration
    from kev_mlx.calibration.run import calibrate
    from kev_mlx.evaluation.compare import compare
    from kev_mlx.evaluation.comparison import Comparison
    from kev_mlx.evaluation.evaluate import evaluate
    from kev_mlx.evaluation.summary import Evaluation
    from kev_mlx.fitting.run import fit
    from kev_mlx.fitting.summary import FitSummary
    from kev_mlx.kev import Kev
    from kev_mlx.loading import load
    from kev_mlx.protocol.request import Choice, Noul, Request, Score
    from kev_mlx.protocol.response import ChoiceAnswer, NoulAnswer, PermuteResponse, Response, ScoreAnswer
    from kev_mlx.reports.errors import ErrorSheet
    from kev_mlx.reports.html import HtmlReport
    from kev_mlx.settings import Settings
    from kev_mlx.training.report import TrainingReport
    from kev_mlx.training.run import train

    __version__: str

__all__ = [
    "BatchResult",
    "Calibration",
    "CheckpointError",
    "Choice",
    "ChoiceAnswer",
    "Comparison",
    "ErrorSheet",
    "Evaluation",
    "FitSummary",
    "HtmlReport",
    "Kev",
    "KevError",
    "ModelError",
    "Noul",
    "NoulAnswer",
    "PermuteResponse",
    "Request",
    "RequestError",
    "Response",
    "Score",
    "ScoreAnswer",
    "Settings",
    "TrainingReport",
    "__version__",
    "answer_file",
    "calibrate",
    "compare",
    "evaluate",
    "fit",
    "load",
    "train",
]
_MODULES = {
    "batch.run": ["BatchResult", "answer_file"],
    "evaluation.compare": ["compare"],
    "evaluation.comparison": ["Comparison"],
    "evaluation.evaluate": ["evaluate"],
    "evaluation.summary": ["Evaluation"],
    "calibration.run": ["calibrate"],
    "calibration.choosing": ["Calibration"],
    "training.report": ["TrainingReport"],
    "fitting.run": ["fit"],
    "fitting.summary": ["FitSummary"],
    "kev": ["Kev"],
    "loading": ["load"],
    "protocol.request": ["Choice", "Noul", "Request", "Score"],
    "protocol.response": ["ChoiceAnswer", "NoulAnswer", "PermuteResponse", "Response", "ScoreAnswer"],
    "reports.errors": ["ErrorSheet"],
    "reports.html": ["HtmlReport"],
    "settings": ["Settings"],
    "training.run": ["train"],
}

prepare_for_mlx()


def _load_name(name: str) -> Any:
    """Import each name on first use, so that the command line starts quickly."""
    if name == "__version__":
        return import_module("importlib.metadata").version("kev-mlx")
    for module, names in _MODULES.items():
        if name in names:
            require_mlx()
            return getattr(import_module(f"kev_mlx.{module}"), name)
    raise AttributeError(f"module 'kev_mlx' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # or a type checker would accept any name
    __getattr__ = _load_name
