"""The token tree, and a layer's work between its matmuls on three routes: MLX operations, Metal kernels and numpy."""
