"""Qwen3.5, Qwen3 and Qwen2.5 as one forward pass over a token tree, and Kev's pointer head."""

from kev_mlx.models.backbone import Backbone
from kev_mlx.models.embedding import DiskEmbedding
from kev_mlx.models.head import PointerHead

__all__ = ["Backbone", "DiskEmbedding", "PointerHead"]
