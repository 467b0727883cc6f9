"""A simulated GPU for child processes, which consists of a fake CUDA driver and a fake TensorRT module.

These environment variables configure it:

SIMULATED_TENSORRT     The TensorRT version (default: 10.3.0).
SIMULATED_CUDA         The driver's major CUDA version (default: 13). TensorRT fails to initialize on an older one.
SIMULATED_MEMORY_MB    The GPU memory that a process may allocate (default: 4000).
SIMULATED_JETSON       If 1, the GPU shares the CPU's memory.
SIMULATED_NO_CAPTURE   If set, capturing an inference in a CUDA graph fails.
SIMULATED_LACKS        A precision, such as INT8, that falls back to FP32.
SIMULATED_NO_KERNEL    If set, a build fails unless the preview feature FASTER_DYNAMIC_SHAPES_0805 is enabled.
SIMULATED_HOLD         The path of a file. A build blocks while that file exists.
"""

import ctypes
import importlib.util
import os
import re
import subprocess
from pathlib import Path

HERE = Path(__file__).parent


def read_driver_counter(name):
    """Return the fake driver's counter `name`. The calling process must use the fake driver."""
    get_counter = ctypes.CDLL("libcuda.so.1").simulated_get_counter
    get_counter.restype = ctypes.c_long
    return get_counter(name.encode())


def build_driver(output_directory):
    """Compile the fake driver into `output_directory`, and return the environment variables that activate it."""
    source = (HERE / "driver.c").read_text()
    if pycuda := importlib.util.find_spec("pycuda"):  # it links many functions that the tests never call
        library = next(Path(pycuda.origin).parent.glob("_driver*.so"))
        imported_symbols = re.findall(r" (cu[A-Z]\w+)", subprocess.check_output(["nm", "-Du", library], text=True))
        source += "".join(
            f"int {name}() {{ return 801; }}\n" for name in imported_symbols if f"int {name}(" not in source
        )
    command = [
        "gcc",
        "-shared",
        "-fPIC",
        "-xc",
        "-",
        "-Wl,-soname,libcuda.so.1",
        "-o",
        output_directory / "libcuda.so.1",
    ]
    subprocess.run(command, input=source, text=True, check=True)
    paths = filter(None, [str(HERE / "modules"), os.environ.get("PYTHONPATH")])
    return {"LD_LIBRARY_PATH": str(output_directory), "PYTHONPATH": os.pathsep.join(paths)}
