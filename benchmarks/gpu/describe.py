"""`python -m benchmarks.gpu.describe DEVICE` prints the hardware and library behind a device, or why it cannot run."""

import sys
from importlib.util import find_spec

from benchmarks.gpu.processes import EXTRA_PACKAGES


def describe(device: str) -> str:
    import headwise as hw

    backend = hw.get_backend(device)
    if device.startswith("cupy"):
        import cupy

        name = cupy.cuda.runtime.getDeviceProperties(backend.device.id)["name"].decode()
        return f"{name}, CuPy {cupy.__version__}, driver {cupy.cuda.runtime.driverGetVersion()}"
    import torch

    name = torch.cuda.get_device_name(backend.device) if backend.device.type == "cuda" else backend.device.type
    return f"{name}, torch {torch.__version__}"


if __name__ == "__main__":
    if find_spec("array_api_compat") is None:
        sys.exit(
            f"array-api-compat is missing. On a machine with a network, run `pip install --no-deps --target "
            f"{EXTRA_PACKAGES.parent.name}/{EXTRA_PACKAGES.name} array-api-compat` in the checkout, and copy it over"
        )
    print(describe(sys.argv[1]))
