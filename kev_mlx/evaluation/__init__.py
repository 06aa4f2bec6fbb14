"""Measuring how far a model's answers can be trusted. Printing the results is the job of `kev_mlx.reports`."""
