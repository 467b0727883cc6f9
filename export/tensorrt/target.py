"""Detection of the TensorRT version and the GPU for which this machine builds engines."""

from functools import cache

from export.tensorrt.requirements import get_preset_requirements
from runtime.backends import nvidia
from runtime.backends.cuda import open_cuda
from runtime.backends.engine_cache import EnginePlatform
from runtime.backends.model_file import ModelFile
from runtime.common.errors import UserError

NO_GPU = "no GPU"


@cache
def detect_tensorrt_platform() -> EnginePlatform:
    """Return the installed TensorRT and GPU, or raise a `UserError` if either is unusable.

    CUDA and TensorRT are initialized here, so that a broken installation is reported before calibration starts.
    """
    try:
        library = nvidia.get_tensorrt_name()
    except UserError as error:
        raise UserError(
            error.cause,
            f"{error.remedy}. With only '.[build]', --onnx-only writes the validated FP16 or INT8 graph for TensorRT "
            "on another machine, and --int8 --cpu builds for this CPU",
        ) from None
    if gpu_name := nvidia.get_gpu_name():
        open_cuda().close()
        nvidia.create_tensorrt_object(nvidia.load_tensorrt().Runtime)
    elif not nvidia.is_rtx():
        raise UserError(f"{library} needs an NVIDIA GPU and none was found", "check nvidia-smi, or use --onnx-only")
    return EnginePlatform(library=library, device=gpu_name or NO_GPU)


def describe_unsupported_tensorrt(model: ModelFile) -> str | None:
    """Return a message if the installed TensorRT is too old to build `model`, or else None."""
    major, minor = get_preset_requirements(model.info).min_tensorrt_version
    if nvidia.is_tensorrt_older_than(major, minor):
        return f"{model.path.name} needs TensorRT {major}.{minor} or later, and this is {nvidia.get_tensorrt_name()}"
    return None
