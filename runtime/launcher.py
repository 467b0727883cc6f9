"""The `l2hcount` console script, which runs each command by a short name.

Unlike with `python -m`, a file such as train.py in the working directory cannot shadow the project's packages.
"""

import runpy
import sys
from importlib.metadata import version

COMMANDS = {
    "stream": ("runtime.stream", "count people in live or recorded video"),
    "count": ("runtime.count", "count people in still images"),
    "history": ("runtime.history", "export a site's history as CSV"),
    "report": ("runtime.report", "create a printable report of recordings or history"),
    "add_camera": ("runtime.add_camera", "query a camera's streams over ONVIF"),
    "doctor": ("runtime.doctor", "check this machine's hardware and software"),
    "bench": ("runtime.bench", "benchmark backends and pipeline stages"),
    "to_onnx": ("export.to_onnx", "export a checkpoint as a model file"),
    "build_engine": ("export.build_engine", "build and verify an engine"),
    "collect": ("calib.collect", "store a site's INT8 ranges with a model"),
    "verify_gpu": ("export.verify_gpu", "verify the TensorRT backend on this GPU"),
    "bundle": ("export.bundle", "create an installation bundle for a Jetson"),
    "deploy": ("export.deploy", "install on Jetsons over SSH"),
    "fit": ("train.fit", "train a network"),
    "fit_scene": ("train.fit_scene", "train the scene model behind two quality flags"),
    "average": ("train.average", "average the weights of fine-tuned checkpoints"),
    "label": ("train.label", "label images with a checkpoint, for training"),
    "evaluate": ("train.evaluate", "evaluate a checkpoint, model or engine"),
    "calibrate_interval": ("train.calibrate_interval", "calibrate a model's count intervals"),
    "tables": ("train.tables", "run one of the paper's tables"),
    "grab": ("train.grab", "capture frames from a camera and pre-label the heads"),
    "adapt": ("train.adapt", "fine-tune to one site"),
}


def main() -> None:
    argument = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if argument in ("-h", "--help"):
        command_list = "\n".join(f"  {name:<20}{description}" for name, (_, description) in COMMANDS.items())
        print(f"usage: l2hcount COMMAND [OPTIONS]\n\n{command_list}\n\nexample:\n  l2hcount stream --camera demo")
        return
    if argument == "--version":
        print(f"l2hcount {version('l2hcount')}")
        return
    for name, (module, _) in COMMANDS.items():
        if argument.replace("-", "_") in (name, module):
            del sys.argv[0]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
            return
    sys.exit(f"error: there is no command {argument!r}; l2hcount --help lists them")
