"""From prompts to logits: the queue, the scheduler, the prefix cache and the one thread that runs MLX."""

from kev_mlx.engine.engine import Engine, PassReport
from kev_mlx.engine.job import Outcome
from kev_mlx.engine.thread import on_mlx_thread

__all__ = ["Engine", "Outcome", "PassReport", "on_mlx_thread"]
