"""`kev-mlx batch`: every row of a file answered once, however often the job is stopped or the file grows."""
