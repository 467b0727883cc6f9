"""Repository-wide checks: import layering, command entry points, documented commands and links, and dependencies."""

import ast
import re
import shlex
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from runtime.launcher import COMMANDS
from tests.support.commands import REPOSITORY_ROOT, get_error_line, parse_command_arguments, run_module, run_python

INSTALLED_PACKAGES = ("runtime", "calib", "export", "train")
TORCH_PACKAGES = {"torch", "torchvision", "timm"}
FORBIDDEN_IMPORTS = {
    "runtime": {"calib", "export", "train", "benchmarks", "tests", "onnx", *TORCH_PACKAGES},
    "calib": {"export", "train", "benchmarks", "tests", *TORCH_PACKAGES},
    "export": {"train", "benchmarks", "tests", *TORCH_PACKAGES},
    "train": {"calib", "export", "benchmarks", "tests"},
    "benchmarks": {"tests"},
}
ALLOWED_IMPORTS_BY_FILE = {
    # These four convert a checkpoint into a model file.
    "export/fold.py": {"train", "torch"},
    "export/onnx_graph.py": {"train", "torch"},
    "export/to_onnx.py": {"train", "torch"},
    "export/verification.py": {"train", "torch"},
    # These three write a model file.
    "train/adapt.py": {"calib", "export"},
    "train/calibrate_interval.py": {"calib"},
    "train/fit_scene.py": {"export"},
    # This one shares the frame selection of INT8 calibration.
    "train/grab.py": {"calib"},
}
# Each runtime package imports only from the packages after it.
RUNTIME_LAYERS = (
    "report",
    "benchmark",
    "site",
    "web",
    "outputs",
    "storage",
    "state",
    "pipeline",
    "config",
    "flow",
    "counting",
    "backends",
    "sources",
    "health",
    "common",
)
DOCUMENTATION_PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]


def iterate_imports(path):
    """Yield the dotted name of every module and symbol that the file at `path` imports, at any scope."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def iterate_documented_commands():
    """Yield the module and the arguments of each `python -m` command in the documentation's shell blocks."""
    pattern = r"python -m ((?:runtime|calib|export|train|benchmarks)\.[\w.]+)([^\n|>&;]*)"
    for page in DOCUMENTATION_PAGES:
        for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.S):
            for module, arguments in re.findall(pattern, block.replace("\\\n", " ")):
                yield pytest.param(module, shlex.split(arguments, comments=True), id=f"{page.name}:{module}")


def list_heading_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("package", FORBIDDEN_IMPORTS)
def test_package_has_no_forbidden_imports(package):
    for path in (REPOSITORY_ROOT / package).rglob("*.py"):
        relative_path = path.relative_to(REPOSITORY_ROOT).as_posix()
        forbidden_packages = FORBIDDEN_IMPORTS[package] - ALLOWED_IMPORTS_BY_FILE.get(relative_path, set())
        imported_packages = {name.partition(".")[0] for name in iterate_imports(path)}
        assert not forbidden_packages & imported_packages, relative_path


def test_every_runtime_package_has_a_layer():
    assert {path.parent.name for path in (REPOSITORY_ROOT / "runtime").glob("*/__init__.py")} == set(RUNTIME_LAYERS)


@pytest.mark.parametrize("layer", RUNTIME_LAYERS)
def test_runtime_layer_imports_only_lower_layers(layer):
    allowed_layers = set(RUNTIME_LAYERS[RUNTIME_LAYERS.index(layer) :])
    for path in (REPOSITORY_ROOT / "runtime" / layer).rglob("*.py"):
        imported_layers = {name.split(".")[1] for name in iterate_imports(path) if name.startswith("runtime.")}
        assert imported_layers <= allowed_layers, path.relative_to(REPOSITORY_ROOT)


def test_libraries_do_not_import_commands():
    module_paths = {
        ".".join(path.relative_to(REPOSITORY_ROOT).with_suffix("").parts): path
        for package in INSTALLED_PACKAGES
        for path in (REPOSITORY_ROOT / package).rglob("*.py")
    }
    commands = {module for module, _ in COMMANDS.values()} & module_paths.keys()
    commands |= {"runtime.launcher", "export.jetson.check", "export.jetson.manage", "export.jetson.serve"}
    for module in module_paths.keys() - commands:
        for name in iterate_imports(module_paths[module]):
            assert not {name, name.rpartition(".")[0]} & commands, f"{module} imports {name}"


@pytest.mark.parametrize("module", [module for module, _ in COMMANDS.values()])
def test_help_shows_example_without_optional_dependencies(module):
    process = run_module(module, "--help", blocked_modules=("torch", "onnx", "scipy", "aiohttp"))
    assert process.returncode == 0, process.stderr
    assert f"example:\n  python -m {module}" in process.stdout


def test_missing_dependency_error_names_the_extra():
    assert "pip install '.[train]'" in get_error_line(run_module("export.to_onnx", blocked_modules=("torch",)))


def test_launcher_accepts_short_and_module_names():
    script = "from runtime.launcher import main; main()"
    assert "--int8" in run_python("-c", script, "build-engine", "--help").stdout
    assert "--heatmap" in run_python("-c", script, "runtime.count", "--help").stdout
    assert "'cont'" in get_error_line(run_python("-c", script, "cont"))


@pytest.mark.parametrize(("module", "arguments"), list(iterate_documented_commands()))
def test_documented_command_accepts_arguments(monkeypatch, module, arguments):
    _, unrecognized_arguments = parse_command_arguments(monkeypatch, module, arguments)
    assert unrecognized_arguments == []


@pytest.mark.parametrize("page", DOCUMENTATION_PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target_path = page.parent / target if target else page
        assert target_path.exists(), target
        if anchor:
            assert anchor in list_heading_anchors(target_path)


@pytest.mark.parametrize("python_version", ["3.10", "3.12"])
def test_jetson_requirements_exclude_jetpack_packages(python_version):
    environment = {
        "platform_release": "5.15.148-tegra",
        "platform_machine": "aarch64",
        "python_version": python_version,
    }

    def list_requirement_names(extra):
        return [
            requirement.name
            for requirement in map(Requirement, metadata.requires("l2hcount"))
            if not requirement.marker or requirement.marker.evaluate(environment | {"extra": extra})
        ]

    assert list_requirement_names("").count("onnxruntime") == 1
    for extra in ("", "site", "build", "tensorrt"):
        assert not [name for name in list_requirement_names(extra) if re.match("numpy|opencv|tensorrt|torch", name)]
