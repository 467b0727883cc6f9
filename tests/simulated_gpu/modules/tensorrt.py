"""A fake `tensorrt` module. Its plan contains the ONNX graph, which ONNX Runtime executes on the fake CUDA stream.

It exposes only the API of the simulated version, allocates memory from the fake driver, and rejects the calls that
TensorRT's documentation forbids. It verifies the project's use of the API, and not TensorRT's kernels.
../__init__.py lists the environment variables that configure it.
"""

import ctypes
import enum
import functools
import json
import math
import os
import time
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx

from runtime.backends.onnx_runtime import open_session

__version__ = os.environ.get("SIMULATED_TENSORRT", "10.3.0")
_VERSION = tuple(map(int, __version__.split(".")[:2]))
_IS_BEFORE_10 = _VERSION < (10,)
_IS_11_OR_LATER = _VERSION >= (11,)
_SCRATCH_BYTES_PER_PIXEL = {"FP32": 172, "FP16": 86, "INT8": 104}  # as TensorRT for RTX reports for `edge`
_driver = ctypes.CDLL("libcuda.so.1")
_callbacks = []
counts = SimpleNamespace(contexts=0, reshapes=0)


def _create_enum(name, *members):
    return enum.IntEnum(name, list(members), start=0)


NetworkDefinitionCreationFlag = _create_enum(
    "Flag", *(["EXPLICIT_BATCH"] if not _IS_11_OR_LATER else []), *(["STRONGLY_TYPED"] if not _IS_BEFORE_10 else [])
)
BuilderFlag = _create_enum(
    "BuilderFlag", "TF32", *([] if _IS_11_OR_LATER else ["FP16", "INT8", "PREFER_PRECISION_CONSTRAINTS"])
)
TacticSource = _create_enum(
    "TacticSource", *([] if _IS_11_OR_LATER else ["CUBLAS", "CUBLAS_LT", "CUDNN"]), "JIT_CONVOLUTIONS"
)
ProfilingVerbosity = _create_enum("ProfilingVerbosity", "LAYER_NAMES_ONLY", "DETAILED")
LayerInformationFormat = _create_enum("LayerInformationFormat", "ONELINE", "JSON")
MemoryPoolType = _create_enum("MemoryPoolType", "WORKSPACE")
if _IS_BEFORE_10:
    PreviewFeature = _create_enum("PreviewFeature", "FASTER_DYNAMIC_SHAPES_0805")
else:
    ExecutionContextAllocationStrategy = _create_enum("Strategy", "STATIC", "ON_PROFILE_CHANGE", "USER_MANAGED")
    IProgressMonitor = type("IProgressMonitor", (), {})
float32, float16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16


class ILogger:
    INTERNAL_ERROR, ERROR, WARNING, INFO, VERBOSE = range(5)


def _abort_process(message):
    _driver.simulated_abort(message.encode())


def _report_error(logger, message, result=None):
    logger.log(ILogger.ERROR, message)
    return result


def _check_driver_version(logger):
    """Return `logger`, or fail in the same way as the CUDA 13 build of TensorRT on an older driver."""
    if int(os.environ.get("SIMULATED_CUDA", 13)) < 13:
        logger.log(ILogger.WARNING, "CUDA initialization failure with error: 35")
        raise TypeError("pybind11::init(): factory function returned nullptr")
    return logger


def _allocate_owned_memory(owner, size):
    """Allocate `size` bytes of GPU memory that is freed with `owner`, which requires a current CUDA context."""
    address = ctypes.c_void_p()
    if status := _driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size)):
        return None if status == 2 else _abort_process(f"TensorRT was called with no usable context (error {status})")

    def free_memory():
        if _driver.cuMemFree_v2(address):
            _abort_process("a TensorRT object was dropped with no usable context")

    weakref.finalize(owner, free_memory).atexit = False
    return address.value


class ILayer:
    __slots__ = ("_dtype", "_node", "_output_type", "name", *([] if _IS_11_OR_LATER else ["precision"]))

    def __init__(self, node, dtype):
        self.name, self._node, self._dtype, self._output_type = node.name, node, dtype, None

    def get_output(self, index):
        return SimpleNamespace(dtype=self._dtype)

    def set_output_type(self, index, dtype):
        if self._dtype not in (float32, float16):
            _abort_process(f"{self.name} computes no float, and was given a float type")
        self._output_type = dtype


class INetworkDefinition(list):
    graph = b""
    strongly_typed = False


class OnnxParser:
    def __init__(self, network, logger):
        self._network, self._error = network, None

    def parse(self, graph):
        try:
            model = onnx.shape_inference.infer_shapes(onnx.load_from_string(graph), check_type=True, strict_mode=True)
            self._error = self._find_unsupported_node(model)
        except Exception as error:
            self._error = f"Failed to parse the ONNX model: {error}"
        if self._error:
            return False
        types = {
            value.name: value.type.tensor_type.elem_type for value in (*model.graph.value_info, *model.graph.output)
        }
        self._network.extend(ILayer(node, types.get(node.output[0])) for node in model.graph.node)
        self._network.graph, self._network.parser = graph, weakref.ref(self)
        return True

    @staticmethod
    def _find_unsupported_node(model):
        unknown = {"LayerNormalization"} if _VERSION < (8, 6) else set()
        unknown |= {"Gelu"} if _IS_BEFORE_10 else set()
        for node in model.graph.node:
            if node.op_type in unknown or node.domain:
                return f"Plugin not found: {node.op_type}"
            if model.graph.input[0].name in node.input and node.op_type != "Cast":
                return f"{node.op_type} does not take UINT8"
        return None

    def get_error(self, index):
        return SimpleNamespace(desc=lambda: self._error)


class ITimingCache:
    """A timing cache that gains one entry with each build."""

    def __init__(self, serialized):
        self.entries = serialized

    def combine(self, input_cache, ignore_mismatch):
        self.entries += input_cache.entries
        return True

    def serialize(self):
        return self.entries + b"timed;"


class IBuilderConfig:
    __slots__ = ("_flags", "_shapes", "_timings", "_workspace", "profiling_verbosity")
    __slots__ += () if _IS_BEFORE_10 else ("progress_monitor",)

    def __init__(self):
        self._flags, self._timings = {"TF32"}, None
        self._workspace = int(os.environ.get("SIMULATED_MEMORY_MB", 4000)) * 10**6
        self.profiling_verbosity = ProfilingVerbosity.LAYER_NAMES_ONLY

    def add_optimization_profile(self, profile):
        self._shapes = profile.shapes

    def set_flag(self, flag):
        self._flags.add(flag.name)

    def set_preview_feature(self, feature, enable):
        (self._flags.add if enable else self._flags.discard)(feature.name)

    def clear_flag(self, flag):
        self._flags.discard(flag.name)

    def get_memory_pool_limit(self, pool):
        return self._workspace

    def set_memory_pool_limit(self, pool, pool_size):
        self._workspace = pool_size

    def get_tactic_sources(self):
        return 15

    def set_tactic_sources(self, sources):
        return True

    def create_timing_cache(self, timings):
        return None if timings.replace(b"timed;", b"") else ITimingCache(timings)

    def set_timing_cache(self, timings, ignore_mismatch):
        self._timings = timings
        return True

    def get_timing_cache(self):
        return self._timings


class IOptimizationProfile:
    def set_shape(self, name, *shapes):
        if not all(0 < low <= optimal <= high for low, optimal, high in zip(*shapes, strict=True)):
            raise RuntimeError("Shape provided for opt is inconsistent with other shapes")
        self.shapes = shapes


def _compute_scratch_bytes(precision, shapes):
    return _SCRATCH_BYTES_PER_PIXEL[precision] * math.prod(shapes[2][:2])


class Builder:
    create_builder_config, create_optimization_profile = IBuilderConfig, IOptimizationProfile

    def __init__(self, logger):
        self._logger = _check_driver_version(logger)

    def create_network(self, flags=0):
        requested_flags = {flag.name for flag in NetworkDefinitionCreationFlag if flags & 1 << flag}
        assert "EXPLICIT_BATCH" in requested_flags or not _IS_BEFORE_10, "the ONNX parser needs an explicit batch"
        network = INetworkDefinition()
        network.strongly_typed = _IS_11_OR_LATER or "STRONGLY_TYPED" in requested_flags
        return network

    def build_serialized_network(self, network, config):
        while (hold_path := os.environ.get("SIMULATED_HOLD")) and Path(hold_path).exists():
            time.sleep(0.05)
        if network.parser() is None:
            _abort_process("the parser, which owns the weights, was dropped before the build")
        if network.strongly_typed and config._flags & {"FP16", "INT8"}:
            return _report_error(self._logger, "precision flags cannot be used with a strongly typed network")
        if "SIMULATED_NO_KERNEL" in os.environ and "FASTER_DYNAMIC_SHAPES_0805" not in config._flags:
            return _report_error(
                self._logger, "Could not find any implementation for node {ForeignNode[Transpose...MatMul]}"
            )
        layers = self._select_precisions(network, config._flags)
        if "INT8" in layers.values() and not network.strongly_typed and "INT8" not in config._flags:
            return _report_error(self._logger, "Int8 precision has been set for a layer, but int8 is not configured")
        precision = next(precision for precision in ("INT8", "FP16", "FP32") if precision in layers.values())
        if os.environ.get("SIMULATED_LACKS") == precision:
            precision, layers = "FP32", dict.fromkeys(layers, "FP32")
        if _compute_scratch_bytes(precision, config._shapes) > config._workspace:
            return _report_error(
                self._logger, "Could not find any implementation for node due to insufficient workspace"
            )
        layer_details = layers if config.profiling_verbosity == ProfilingVerbosity.DETAILED else {}
        return json.dumps([precision, config._shapes, layer_details, __version__]).encode() + b"\n" + network.graph

    @staticmethod
    def _select_precisions(network, flags):
        """Return the precision of each Conv and Softplus layer. A weakly typed build uses FP16 where allowed."""
        dequantized = {layer._node.output[0] for layer in network if layer._node.op_type == "DequantizeLinear"}

        def select_precision(layer):
            if layer._node.input[0] in dequantized:
                return "INT8"
            if network.strongly_typed:
                return "FP16" if layer._dtype == float16 else "FP32"
            pinned = getattr(layer, "precision", None) == float32 and "PREFER_PRECISION_CONSTRAINTS" in flags
            return "FP16" if "FP16" in flags and not pinned else "FP32"

        reported_layers = (layer for layer in network if layer._node.op_type in ("Conv", "Softplus"))
        return {f"{layer._node.op_type} {layer._node.output[0]}": select_precision(layer) for layer in reported_layers}


class Runtime:
    def __init__(self, logger):
        self._logger = _check_driver_version(logger)

    def deserialize_cuda_engine(self, plan):
        header, _, graph = bytes(plan).partition(b"\n")
        try:
            precision, shapes, *rest = json.loads(header)
        except ValueError:
            return _report_error(self._logger, "Serialization assertion magicTagRead == kMAGIC_TAG failed")
        layers, version = rest or ({}, __version__)
        if version != __version__:
            return _report_error(self._logger, "The engine plan file is not compatible with this version of TensorRT")
        engine = ICudaEngine(self._logger, precision, shapes, layers, graph)
        weight_bytes = len(graph) // (4 if precision == "INT8" else 1)
        return (
            engine
            if _allocate_owned_memory(engine, weight_bytes)
            else _report_error(self._logger, "Cuda Runtime (out of memory)")
        )


@functools.lru_cache(maxsize=2)
def _load_network(graph):
    constants = {tensor.name: tensor for tensor in onnx.load_from_string(graph).graph.initializer}
    stride = onnx.numpy_helper.to_array(constants["stride"]).item()
    upsampling = stride if "area" in constants else 1  # the paper's unfolded graph
    return SimpleNamespace(session=open_session(graph, optimise=False), stride=stride, upsampling=upsampling)


class IRuntimeConfig:
    """Includes the runtime cache of TensorRT for RTX, so that a test can use this module in its place."""

    strategy = cache = None

    def set_execution_context_allocation_strategy(self, strategy):
        self.strategy = strategy

    def create_runtime_cache(self):
        return object()

    def set_runtime_cache(self, cache):
        self.cache = cache
        return True


class ICudaEngine:
    def __init__(self, logger, precision, shapes, layers, graph):
        self._logger, self._shapes, self._layers, self._network = logger, shapes, layers, _load_network(graph)
        self._scratch_bytes, self._contexts = _compute_scratch_bytes(precision, shapes), weakref.WeakSet()
        if not _IS_11_OR_LATER:
            self.device_memory_size = self._scratch_bytes
        if _VERSION >= (10, 1):
            self.device_memory_size_v2 = self._scratch_bytes

    if not _IS_11_OR_LATER:

        def create_execution_context_without_device_memory(self):
            return self._create_context(own_scratch=False)

    def create_execution_context(self, *strategy):
        if strategy and _IS_BEFORE_10:
            raise TypeError("create_execution_context(): incompatible function arguments")
        strategy_name = strategy and getattr(strategy[0], "strategy", strategy[0]).name
        return self._create_context(own_scratch=strategy_name != "USER_MANAGED")

    if _IS_11_OR_LATER:

        def create_runtime_config(self):
            return IRuntimeConfig()

    def _create_context(self, own_scratch):
        context = IExecutionContext(self, has_profile=not (_IS_BEFORE_10 and self._contexts))
        if own_scratch:
            context._state.scratch = _allocate_owned_memory(context, self._scratch_bytes)
        if not _allocate_owned_memory(context, 100_000) or (own_scratch and not context._state.scratch):
            return _report_error(self._logger, "Cuda Runtime (out of memory)")
        self._contexts.add(context)
        return context

    def create_engine_inspector(self):
        layers = [
            {
                "Name": name,
                "LayerType": "CaskConvolution" if name.startswith("Conv") else "PointWiseV2",
                "Inputs": [{"Format/Datatype": "N/A due to dynamic shapes"}],
                "Weights": {"Type": precision},
            }
            for name, precision in self._layers.items()
        ]
        return SimpleNamespace(get_engine_information=lambda _: json.dumps({"Layers": layers}))


class IExecutionContext:
    """An execution context. Modifying or destroying it while enqueued or captured work can still run aborts."""

    __slots__ = ("__weakref__", "_engine", "_has_profile", "_state")

    def __init__(self, engine, has_profile):
        self._engine, self._has_profile = engine, has_profile
        self._state = SimpleNamespace(shape=None, scratch=None, addresses={}, version=0, is_initialized=False)
        counts.contexts += 1

    def __del__(self):
        self._state.version = None
        counts.contexts -= 1

    def _set_scratch(self, memory):
        self._state.scratch = memory
        self._state.version += 1

    device_memory = property(None, _set_scratch)

    if _VERSION >= (10, 1):

        def set_device_memory(self, memory, size):
            if size < self._engine._scratch_bytes:
                return _report_error(self._engine._logger, "the device memory is too small")
            return self._set_scratch(memory)

    def set_input_shape(self, name, shape):
        smallest, _, largest = self._engine._shapes
        if not self._has_profile:
            return _report_error(self._engine._logger, "Profile 0 has been chosen by another IExecutionContext", False)
        if not all(low <= side <= high for low, side, high in zip(smallest, shape, largest, strict=True)):
            return _report_error(self._engine._logger, "the dimensions do not satisfy any optimization profile", False)
        self._state.shape, self._state.is_initialized = tuple(shape), False
        self._state.version += 1
        counts.reshapes += 1
        return True

    def get_tensor_shape(self, name):
        network = self._engine._network
        return tuple(-(-side // network.stride) * network.upsampling for side in self._state.shape[:2])

    def set_tensor_address(self, name, memory):
        if name not in ("frame", "density") or memory % 256:
            return _report_error(self._engine._logger, "no such tensor, or its address is not aligned", False)
        self._state.addresses[name] = memory
        self._state.version += 1
        return True

    def execute_async_v3(self, stream_handle):
        state, stream = self._state, ctypes.c_void_p(stream_handle)
        if not (state.shape and state.scratch and len(state.addresses) == 2):
            return _report_error(
                self._engine._logger, "a shape, an address or the device memory has not been set", False
            )
        must_wait = not state.is_initialized or "SIMULATED_NO_CAPTURE" in os.environ
        if must_wait and _driver.simulated_is_capturing(stream) and _driver.cuStreamSynchronize(stream):
            return _report_error(self._engine._logger, "operation not permitted when stream is capturing", False)
        state.is_initialized = True
        work = functools.partial(
            _run_inference, self._engine._network, state, state.version, self._engine._scratch_bytes
        )
        _callbacks.append(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(work))
        return _driver.cuLaunchHostFunc(stream, _callbacks[-1], None) == 0


def _run_inference(network, state, version, scratch_bytes, _):
    if state.version != version:
        _abort_process("a context was modified or destroyed while its work was pending")

    def require_accessible(address, size):
        if not _driver.simulated_is_gpu_accessible(ctypes.c_void_p(address), ctypes.c_size_t(size)):
            _abort_process("the engine was given memory that the GPU cannot access, or too little")
        return address

    require_accessible(state.scratch, scratch_bytes)
    size = math.prod(state.shape)
    frame = np.frombuffer(ctypes.string_at(require_accessible(state.addresses["frame"], size), size), np.uint8)
    density = network.session.run(None, {"frame": frame.reshape(state.shape)})[0]
    ctypes.memmove(require_accessible(state.addresses["density"], density.nbytes), density.ctypes.data, density.nbytes)
