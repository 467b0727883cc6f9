"""Compilation of an ONNX graph with TensorRT 8.5 to 11. The graph's tensor types determine the precision."""

import hashlib
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx
from tqdm import tqdm

from runtime.backends import nvidia
from runtime.backends.engine_cache import EngineKey, get_cache_directory
from runtime.backends.model_file import INPUT_NAME
from runtime.common.errors import UserError
from runtime.common.files import write_atomically
from runtime.common.types import Size

log = logging.getLogger(__name__)


def compile_graph(graph: bytes, key: EngineKey, optimal_wh: Size, workspace_bytes: int | None = None) -> bytes:
    """Return a serialized engine for input sizes in `key.profile_range_wh`, optimized for `optimal_wh`.

    Without `workspace_bytes`, TensorRT may choose kernels that need all of the GPU's memory.
    """
    tensorrt = nvidia.load_tensorrt()
    builder = nvidia.create_tensorrt_object(tensorrt.Builder)
    network, _parser = parse_graph(builder, graph)  # The parser owns the weights, so it must outlive the build.
    config = builder.create_builder_config()
    config.profiling_verbosity = tensorrt.ProfilingVerbosity.DETAILED  # The inspector needs this for layer types.
    profile = builder.create_optimization_profile()
    min_wh, max_wh = key.profile_range_wh
    profile.set_shape(INPUT_NAME, *((height, width, 3) for width, height in (min_wh, optimal_wh, max_wh)))
    config.add_optimization_profile(profile)
    if key.precision == "fp32" and hasattr(tensorrt.BuilderFlag, "TF32"):
        config.clear_flag(tensorrt.BuilderFlag.TF32)  # TF32 is the default, and has only FP16's mantissa.
    if nvidia.is_tensorrt_older_than(10):
        _configure_weak_typing(tensorrt, config, network, graph, key.precision)
    with _use_timing_cache(tensorrt, config, key), _show_progress(tensorrt, config):
        serialized_engine = _build_with_fallbacks(builder, network, config, workspace_bytes)
        if serialized_engine is None:
            remedy = "build with --fp16, " if key.precision == "int8" else ""
            raise nvidia.create_tensorrt_error(
                "could not build the engine", f"{remedy}free some memory, or choose a smaller --tile"
            )
    return bytes(serialized_engine)


def _build_with_fallbacks(builder: Any, network: Any, config: Any, workspace_bytes: int | None) -> Any:
    """Build `network`, retrying without the `workspace_bytes` limit and then with TensorRT 8.5's preview feature.

    Return None if every attempt fails.
    """
    workspace_pool = nvidia.load_tensorrt().MemoryPoolType.WORKSPACE
    nvidia.drain_error_messages()  # Discard the parser's warnings, which are unrelated to a build failure.
    if workspace_bytes:
        default_limit_bytes = config.get_memory_pool_limit(workspace_pool)
        config.set_memory_pool_limit(workspace_pool, workspace_bytes)
        if (serialized_engine := builder.build_serialized_network(network, config)) is not None:
            return serialized_engine
        log.warning(
            "building again without the limit of %.0f MB of workspace (%s)",
            workspace_bytes / 1e6,
            nvidia.drain_error_messages(),
        )
        config.set_memory_pool_limit(workspace_pool, default_limit_bytes)
    serialized_engine = builder.build_serialized_network(network, config)
    if serialized_engine is None and nvidia.is_tensorrt_older_than(8, 6):
        # Without this feature, the default since 8.6, a Transpose and MatMul of dynamic shape may have no kernel.
        log.warning("building again with FASTER_DYNAMIC_SHAPES_0805 (%s)", nvidia.drain_error_messages())
        config.set_preview_feature(nvidia.load_tensorrt().PreviewFeature.FASTER_DYNAMIC_SHAPES_0805, True)
        serialized_engine = builder.build_serialized_network(network, config)
    return serialized_engine


def read_logged_scratch_bytes() -> int | None:
    """Return the activation memory of the last engine built, as logged by TensorRT, or None if it logged none.

    Without a GPU the engine cannot be loaded, so the log is the only source of this value.
    """
    logged_sizes = re.findall(r"Total Activation Memory: (\d+)", "\n".join(nvidia.get_tensorrt_logger().notes))
    return int(logged_sizes[-1]) if logged_sizes else None


def parse_graph(builder: Any, graph: bytes) -> tuple[Any, Any]:
    """Parse the ONNX `graph`, and return the TensorRT network and the parser that owns its weights."""
    tensorrt = nvidia.load_tensorrt()
    flags = tensorrt.NetworkDefinitionCreationFlag
    if nvidia.is_tensorrt_older_than(10):
        network = builder.create_network(1 << int(flags.EXPLICIT_BATCH))
    else:
        network = builder.create_network(1 << int(flags.STRONGLY_TYPED) if hasattr(flags, "STRONGLY_TYPED") else 0)
    parser = tensorrt.OnnxParser(network, nvidia.get_tensorrt_logger())
    if not parser.parse(graph):
        raise UserError(
            f"{nvidia.get_tensorrt_name()} cannot parse the graph ({parser.get_error(0).desc()})",
            "export the model again",
        )
    return network, parser


def _configure_weak_typing(tensorrt: Any, config: Any, network: Any, graph: bytes, precision: str) -> None:
    """Set the builder flags that TensorRT 8 requires for `precision`, and constrain the head to FP32.

    TensorRT 8 is weakly typed, so with the FP16 flag it would otherwise run the head in FP16 too.
    """
    sources = tensorrt.TacticSource
    # These libraries would occupy hundreds of megabytes at run time.
    disabled_sources = sum(1 << int(source) for source in (sources.CUBLAS, sources.CUBLAS_LT, sources.CUDNN))
    config.set_tactic_sources(config.get_tactic_sources() & ~disabled_sources)
    if precision == "fp32":
        return
    config.set_flag(tensorrt.BuilderFlag.FP16)
    if precision == "int8":
        config.set_flag(tensorrt.BuilderFlag.INT8)
    config.set_flag(tensorrt.BuilderFlag.PREFER_PRECISION_CONSTRAINTS)
    head_node_names = find_fp32_head_nodes(graph)
    for layer in network:
        if layer.name in head_node_names and layer.get_output(0).dtype == tensorrt.float32:
            layer.precision = tensorrt.float32
            layer.set_output_type(0, tensorrt.float32)


def find_fp32_head_nodes(graph: bytes) -> set[str]:
    """Return the names of the nodes of `graph` between each Cast to FP32 and the next Cast to FP16.

    Casts are excluded: the parser sets their output type, and their input may be boolean.
    """
    fp32_tensors: set[str] = set()
    node_names = set()
    for node in onnx.load_from_string(graph).graph.node:
        if node.output[0].endswith("/fp16"):
            continue
        if node.output[0].endswith("/fp32") or fp32_tensors.intersection(node.input):
            fp32_tensors.update(node.output)
            if node.op_type != "Cast":
                node_names.add(node.name)
    return node_names - {""}


@contextmanager
def _use_timing_cache(tensorrt: Any, config: Any, key: EngineKey) -> Iterator[None]:
    """Load the kernel timings for `key.platform` into `config` on entry, and save them on exit.

    Cached timings make a build several times faster. TensorRT for RTX does not time kernels, so it has no cache.
    """
    if nvidia.is_rtx():
        yield
        return
    path = get_cache_directory() / f"{hashlib.sha256(str(key.platform).encode()).hexdigest()[:12]}.timings"
    initial_bytes = _read_timing_cache(path)
    timings = config.create_timing_cache(initial_bytes)
    if timings is None or not config.set_timing_cache(timings, False):
        log.warning("the timing cache %s is corrupt, so this build times every kernel again", path)
        timings = config.create_timing_cache(b"")
        config.set_timing_cache(timings, False)
    try:
        yield
    finally:  # The timings of a failed build also shorten the next attempt.
        _save_timing_cache(config, path, initial_bytes)


def _read_timing_cache(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""


def _save_timing_cache(config: Any, path: Path, initial_bytes: bytes) -> None:
    """Write `config`'s timings, merged with those that other processes saved since `initial_bytes` was read.

    The write is atomic. If two processes save at the same instant, one's timings are lost, which only costs time.
    """
    timings = config.get_timing_cache()
    if (current_bytes := _read_timing_cache(path)) != initial_bytes:
        other_timings = config.create_timing_cache(current_bytes)
        if other_timings is None or not timings.combine(other_timings, False):
            log.warning("%s changed during the build and could not be merged, so it is overwritten", path)
    write_atomically(path, bytes(timings.serialize()))


@contextmanager
def _show_progress(tensorrt: Any, config: Any) -> Iterator[None]:
    """Show a progress bar for each build phase, if this TensorRT version reports progress."""
    if not hasattr(tensorrt, "IProgressMonitor"):
        log.info("%s reports no progress; a first build takes several minutes", nvidia.get_tensorrt_name())
        yield
        return
    progress_bars: dict[str, tqdm] = {}

    class BuildProgressMonitor(tensorrt.IProgressMonitor):
        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            progress_bars[phase_name] = tqdm(desc=phase_name, total=num_steps, leave=False, delay=1, disable=None)

        def step_complete(self, phase_name: str, step: int) -> bool:
            if phase_name in progress_bars:
                progress_bars[phase_name].update()
            return True

        def phase_finish(self, phase_name: str) -> None:
            if phase_name in progress_bars:
                progress_bars.pop(phase_name).close()

    config.progress_monitor = BuildProgressMonitor()
    yield
