"""Float32 kernels in Numba's dialect. Only the compiler's own process imports them: see `headwise_numpy._loader`."""
