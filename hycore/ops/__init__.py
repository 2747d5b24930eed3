"""The public operators. Each runs its CUDA kernel on Hopper, and its reference anywhere else."""
