"""The CuPy backend of headwise. Use it with `device="cupy"`, `"cupy:1"` or `"cupy:0:tensor-cores"`."""
