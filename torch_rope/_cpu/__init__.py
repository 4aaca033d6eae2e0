"""The Numba kernels. They are imported on first use, so that `import torch_rope` stays quick."""
