"""The licence texts of the third-party software in a bundle.

Each wheel includes its own licence, but those of PyAV and pillow-heif omit the licence texts of their shared libraries.
"""

import re
import zipfile
from email import message_from_bytes
from pathlib import Path
from typing import NamedTuple

from runtime.common.errors import UserError

LICENCES_DIRECTORY = "licences"
_LICENCE_TEXTS_DIRECTORY = Path(__file__).with_name("terms")
_LICENCE_FILE_PATTERN = re.compile(r"(?i)(licen[cs]e|copying|notice)[^/]*(?<!\.py)$")
_VENDORED_LIBRARY_PATTERN = re.compile(r"(?:av|pillow_heif)\.libs/lib(.+)-\w{8}\.so.*")


class _VendoredProject(NamedTuple):
    """A third-party project whose shared libraries are included in the wheel of PyAV or pillow-heif.

    Attributes:
        library_pattern: A regular expression for the names of its libraries, without the "lib" prefix.
        licence: The SPDX licence identifier.
        licence_files: The names of its licence texts in the `terms` directory.
        source_url: The location of its source code, without the URL scheme.
    """

    library_pattern: str
    licence: str
    licence_files: tuple[str, ...]
    source_url: str


_LGPL3_FILES = ("LGPL-3.txt", "GPL-3.txt")
_VENDORED_PROJECTS = {
    "FFmpeg": _VendoredProject(
        "av(codec|device|filter|format|util)|sw(resample|scale)", "LGPL-3.0-or-later", _LGPL3_FILES, "ffmpeg.org"
    ),
    "x264": _VendoredProject("x264", "GPL-2.0-or-later", ("GPL-2.txt",), "code.videolan.org/videolan/x264"),
    "x265": _VendoredProject("x265", "GPL-2.0-or-later", ("GPL-2.txt",), "bitbucket.org/multicoreware/x265_git"),
    "libheif": _VendoredProject("heif", "LGPL-3.0-or-later", _LGPL3_FILES, "github.com/strukturag/libheif"),
    "libde265": _VendoredProject("de265", "LGPL-3.0-or-later", _LGPL3_FILES, "github.com/strukturag/libde265"),
    "GnuTLS": _VendoredProject("gnutls", "LGPL-2.1-or-later", ("LGPL-2.1.txt",), "gnutls.org"),
    "Nettle": _VendoredProject("nettle|hogweed", "LGPL-3.0-or-later", _LGPL3_FILES, "www.lysator.liu.se/~nisse/nettle"),
    "GMP": _VendoredProject("gmp", "LGPL-3.0-or-later", _LGPL3_FILES, "gmplib.org"),
    "libunistring": _VendoredProject(
        "unistring", "LGPL-3.0-or-later", _LGPL3_FILES, "www.gnu.org/software/libunistring"
    ),
    "ALSA": _VendoredProject("asound", "LGPL-2.1-or-later", ("LGPL-2.1.txt",), "www.alsa-project.org"),
    "LAME": _VendoredProject("mp3lame", "LGPL-2.0-or-later", ("LGPL-2.1.txt",), "lame.sourceforge.io"),
    "OpenCORE AMR": _VendoredProject("opencore-amr(nb|wb)", "Apache-2.0", (), "sourceforge.net/projects/opencore-amr"),
    "dav1d": _VendoredProject("dav1d", "BSD-2-Clause", ("dav1d.txt",), "code.videolan.org/videolan/dav1d"),
    "SVT-AV1": _VendoredProject("SvtAv1Enc", "BSD-3-Clause-Clear", ("svt-av1.txt",), "gitlab.com/AOMediaCodec/SVT-AV1"),
    "libvpx": _VendoredProject("vpx", "BSD-3-Clause", ("libvpx.txt",), "chromium.googlesource.com/webm/libvpx"),
    "libwebp": _VendoredProject(
        "webp(mux)?|sharpyuv", "BSD-3-Clause", ("libwebp.txt",), "chromium.googlesource.com/webm/libwebp"
    ),
    "Opus": _VendoredProject("opus", "BSD-3-Clause", ("opus.txt",), "opus-codec.org"),
    "libxcb": _VendoredProject("xcb(-shape|-shm|-xfixes)?", "MIT", ("libxcb.txt",), "xcb.freedesktop.org"),
    "libXau": _VendoredProject("Xau", "MIT", ("libxau.txt",), "gitlab.freedesktop.org/xorg/lib/libxau"),
    "libdrm": _VendoredProject("drm", "MIT", ("libdrm.txt",), "gitlab.freedesktop.org/mesa/drm"),
}
_VENDORED_LIBRARIES_NOTE = """
Inside the wheels of PyAV and pillow-heif

PyAV's FFmpeg is linked with x264 and x265, and pillow-heif's libheif with x265, so take these libraries together to be
under the GPL, version 3. Whoever gives this bundle, or a board made from it, to someone else must offer them the
source. https://github.com/PyAV-Org/pyav-ffmpeg builds PyAV's libraries, and names each version and patch. pillow_heif/
names the sources of the others. The notices of the BSD and MIT libraries are as Debian 12 collects them.
"""


def collect_licence_files(wheels: list[Path]) -> dict[str, bytes]:
    """Return the licence texts of `wheels` and a README.txt that lists them, keyed by path in the bundle."""
    files: dict[str, bytes] = {}
    readme_lines = ["Third-party software in this bundle. The terms of l2hcount are in ../LICENSE and ../NOTICE.", ""]
    vendored_libraries = []
    for wheel in wheels:
        package, version = wheel.name.split("-")[:2]
        with zipfile.ZipFile(wheel) as archive:
            member_names = archive.namelist()
            licence_names = [name for name in member_names if _LICENCE_FILE_PATTERN.search(name)]
            for name in licence_names:
                flattened_name = name.partition("/")[2].replace("/", "-")
                files[f"{package}/{flattened_name}"] = archive.read(name)
            reference = f"; see {package}/" if licence_names else ""
            readme_lines.append(f"{package} {version}: {_read_declared_licence(archive)}{reference}")
        vendored_libraries += [
            match[1] for name in member_names if (match := _VENDORED_LIBRARY_PATTERN.fullmatch(name))
        ]
    if vendored_libraries:
        readme_lines.append(_VENDORED_LIBRARIES_NOTE)
    for name in sorted(set(map(_find_vendored_project, vendored_libraries)), key=str.lower):
        project = _VENDORED_PROJECTS[name]
        for file_name in project.licence_files:
            files[file_name] = (_LICENCE_TEXTS_DIRECTORY / file_name).read_bytes()
        references = ", ".join(project.licence_files) or "../LICENSE"
        readme_lines.append(f"{name}: {project.licence}; see {references}; https://{project.source_url}")
    files["README.txt"] = "\n".join([*readme_lines, ""]).encode()
    return {f"{LICENCES_DIRECTORY}/{name}": content for name, content in files.items()}


def _read_declared_licence(wheel: zipfile.ZipFile) -> str:
    """Return the first line of the licence that the metadata of `wheel` declares."""
    metadata_bytes = b"".join(
        wheel.read(name) for name in wheel.namelist() if re.fullmatch(r"[^/]+-info/METADATA", name)
    )
    headers = message_from_bytes(metadata_bytes)
    classifiers = [text for text in headers.get_all("Classifier", []) if text.startswith("License ::")]
    classifier_licences = ", ".join(text.rpartition(" :: ")[2] for text in classifiers)
    licence = headers["License-Expression"] or headers["License"] or classifier_licences or "no licence is named"
    return str(licence).splitlines()[0]


def _find_vendored_project(library: str) -> str:
    for name, project in _VENDORED_PROJECTS.items():
        if re.fullmatch(project.library_pattern, library):
            return name
    raise UserError(f"a wheel contains lib{library}, whose licence is not known", f"add it to {__file__}")
