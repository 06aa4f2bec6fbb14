"""Kev decision models on MLX.

import kev_mlx
kev = kev_mlx.load("4b")
kev.decide("I was charged twice.", {"billing": {"type": "noul", "instructions": "Is this about billing?"}})
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kev_mlx.errors import CheckpointError as CheckpointError
from kev_mlx.errors import KevError as KevError
from kev_mlx.errors import ModelError as ModelError
from kev_mlx.errors import RequestError as RequestError
from kev_mlx.machine import prepare_for_mlx, require_mlx

if TYPE_CHECKING:  # "X as X" tells a type checker that X is exported
    from kev_mlx.batch.run import BatchResult as BatchResult
    from kev_mlx.batch.run import answer_file as answer_file
    from kev_mlx.calibration.choosing import Calibration as Calibration
    from kev_mlx.calibration.run import calibrate as calibrate
    from kev_mlx.evaluation.compare import compare as compare
    from kev_mlx.evaluation.comparison import Comparison as Comparison
    from kev_mlx.evaluation.evaluate import evaluate as evaluate
    from kev_mlx.evaluation.summary import Evaluation as Evaluation
    from kev_mlx.fitting.run import fit as fit
    from kev_mlx.fitting.summary import FitSummary as FitSummary
    from kev_mlx.kev import Kev as Kev
    from kev_mlx.loading import load as load
    from kev_mlx.protocol.request import Choice as Choice
    from kev_mlx.protocol.request import Noul as Noul
    from kev_mlx.protocol.request import Request as Request
    from kev_mlx.protocol.request import Score as Score
    from kev_mlx.protocol.response import ChoiceAnswer as ChoiceAnswer
    from kev_mlx.protocol.response import NoulAnswer as NoulAnswer
    from kev_mlx.protocol.response import PermuteResponse as PermuteResponse
    from kev_mlx.protocol.response import Response as Response
    from kev_mlx.protocol.response import ScoreAnswer as ScoreAnswer
    from kev_mlx.reports.errors import ErrorSheet as ErrorSheet
    from kev_mlx.reports.html import HtmlReport as HtmlReport
    from kev_mlx.settings import Settings as Settings
    from kev_mlx.training.report import TrainingReport as TrainingReport
    from kev_mlx.training.run import train as train

    __version__: str

_MODULES = {
    "batch.run": ["BatchResult", "answer_file"],
    "errors": ["CheckpointError", "KevError", "ModelError", "RequestError"],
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


if not TYPE_CHECKING:  # or a type checker would accept any name
    __all__ = ["__version__", *(name for names in _MODULES.values() for name in names)]
    __getattr__, __dir__ = _load_name, __all__.copy
