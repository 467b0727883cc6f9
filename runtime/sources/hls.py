"""Fetches the playlists and segments of an HTTPS stream for FFmpeg, which omits its TLS options from those requests."""

import io
import re
from urllib.parse import urljoin

from runtime.common.errors import UserError
from runtime.sources.http_client import HttpCameraClient

_MAX_RESOURCE_BYTES = 128 * 2**20
_PLAYLIST_URI_PATTERN = re.compile(r'^[^#\s][^\r\n]*|(?<=URI=")[^"\r\n]+', re.MULTILINE)
_ENCRYPTION_PATTERN = re.compile(r"^#EXT-X-KEY:.*METHOD=AES-128", re.MULTILINE)


def fetch_hls_resource(client: HttpCameraClient, url: str, _flags: int, options: dict[str, str]) -> io.BytesIO:
    """Download the playlist or segment at `url`. With `client` bound, this is an `io_open` callback for PyAV.

    FFmpeg's `options` give the byte range of a segment that is part of a larger file.
    """
    headers = {}
    if end_offset := int(options.get("end_offset", 0)):
        headers["Range"] = f"bytes={options.get('offset', 0)}-{end_offset - 1}"
    with client.send_request(url, headers) as response:
        if headers and response.status_code != 206:
            raise UserError("the HLS server ignores byte ranges", "enable range requests on the server")
        content = bytearray()
        for chunk in response.iter_content(2**16):
            content += chunk
            if len(content) > _MAX_RESOURCE_BYTES:
                raise UserError(
                    f"an HLS segment is over the limit of {_MAX_RESOURCE_BYTES >> 20} MB", "select shorter segments"
                )
    if not content.startswith(b"#EXTM3U"):
        return io.BytesIO(content)
    playlist = content.decode(errors="replace")
    if _ENCRYPTION_PATTERN.search(playlist):
        raise UserError("HLS over HTTPS cannot have AES-128 segments", "disable the encryption of segments")
    # FFmpeg does not see redirects, so it would resolve relative URIs against the wrong base.
    return io.BytesIO(_PLAYLIST_URI_PATTERN.sub(lambda uri: urljoin(response.url, uri[0]), playlist).encode())
