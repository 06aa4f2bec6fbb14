"""A fitted model as it is stored and served. Making one is the job of `kev_mlx.fitting`."""
