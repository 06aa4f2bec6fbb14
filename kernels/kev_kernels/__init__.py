"""The token tree and the two mixers that read it, each on two routes: MLX operations and our own Metal kernels."""
