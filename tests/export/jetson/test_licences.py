import re
import zipfile

import pytest

from export.jetson import licences
from export.jetson.licences import collect_licence_files
from runtime.common.errors import UserError


def write_pyav_wheel(directory, *libraries):
    with zipfile.ZipFile(path := directory / "av-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("av-1.0.dist-info/METADATA", "Name: av\nLicense-Expression: BSD-3-Clause\n")
        wheel.writestr("av-1.0.dist-info/licenses/LICENSE.txt", "its own terms")
        for library in libraries:
            wheel.writestr(f"av.libs/lib{library}-0123abcd.so.1.2", "")
    return path


def test_licence_files_cover_wheel_and_vendored_libraries(tmp_path):
    files = collect_licence_files([write_pyav_wheel(tmp_path, "avcodec", "x264", "xcb-shm")])
    readme = files["licences/README.txt"].decode()
    assert "av 1.0: BSD-3-Clause" in readme and "x264: GPL-2.0-or-later" in readme and "must offer" in readme
    assert files["licences/av/licenses-LICENSE.txt"] == b"its own terms"
    referenced_files = set(re.findall(r"[\w.-]+\.txt", readme))
    assert referenced_files == {"GPL-2.txt", "GPL-3.txt", "LGPL-3.txt", "libxcb.txt"}
    assert all(files[f"licences/{name}"] for name in referenced_files)


def test_referenced_licence_texts_match_terms_directory():
    referenced_files = {text for project in licences._VENDORED_PROJECTS.values() for text in project.licence_files}
    assert referenced_files == {path.name for path in licences._LICENCE_TEXTS_DIRECTORY.iterdir()}


def test_library_with_unknown_licence_raises_error(tmp_path):
    with pytest.raises(UserError, match="libnew, whose licence is not known"):
        collect_licence_files([write_pyav_wheel(tmp_path, "avcodec", "new")])


def test_licence_is_read_from_classifiers_if_licence_field_is_missing(tmp_path):
    wheel_path = tmp_path / "jinja2-3.1.6-py3-none-any.whl"
    with zipfile.ZipFile(wheel_path, "w") as archive:
        metadata = "Classifier: Typing :: Typed\nClassifier: License :: OSI Approved :: BSD License\n"
        archive.writestr("jinja2-3.1.6.dist-info/METADATA", metadata)
    assert b"jinja2 3.1.6: BSD License\n" in collect_licence_files([wheel_path])["licences/README.txt"]


def test_licence_files_cover_libraries_of_pillow_heif(tmp_path):
    with zipfile.ZipFile(wheel_path := tmp_path / "pillow_heif-1.8.1-py3-none-any.whl", "w") as archive:
        archive.writestr("pillow_heif.libs/libde265-2a08167a.so.0.2.3", "")
    files = collect_licence_files([wheel_path])
    assert b"libde265: LGPL-3.0-or-later" in files["licences/README.txt"]
    assert "licences/LGPL-3.txt" in files
