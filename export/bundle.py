"""Pack the runtime, a model, a site file and their wheels into an archive that installs on a Jetson offline."""

import gzip
import logging
from pathlib import Path

from runtime.common.cli import CommandParser, run_command
from runtime.common.errors import UserError
from runtime.common.files import write_atomically

log = logging.getLogger(__name__)


def make_bundle(jetpack: int, output_path: Path, model_path: Path | None = None, site_path: Path | None = None) -> None:
    """Write a bundle for the JetPack major version `jetpack` to `output_path`, as a .tar.gz archive.

    `model_path` defaults to the site file's model, or else the shipped model. `site_path` defaults to the demo site.
    """
    from export.jetson.bundle_contents import collect_bundle_files, create_tar_archive
    from export.jetson.layout import BUNDLE_DIRECTORY

    if not output_path.name.lower().endswith((".tar.gz", ".tgz")):
        raise UserError(f"--output must end in .tar.gz or .tgz, got {output_path}", "try -o l2hcount.tar.gz")
    archive = create_tar_archive(collect_bundle_files(jetpack, model_path, site_path), BUNDLE_DIRECTORY)
    # A site's files may contain a password or a private key.
    write_atomically(output_path, gzip.compress(archive, compresslevel=1, mtime=0), is_private=site_path is not None)


def main() -> None:
    parser = CommandParser("export.bundle", __doc__, "--jetpack 6 --site site.yaml -o l2hcount.tar.gz")
    parser.add_argument("--jetpack", type=int, choices=(6, 7), required=True, help="the board's JetPack major version")
    parser.add_model_option()
    parser.add_argument(
        "--site", type=Path, metavar="FILE", help="site file for a board that has none (default: the demo site)"
    )
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", required=True, help="the .tar.gz file to write")
    args = parser.parse_args()
    make_bundle(args.jetpack, args.output, args.model, args.site)
    log.info("wrote %s (%.0f MB); on the board, run", args.output, args.output.stat().st_size / 1e6)
    log.info("  tar -xzf %s && sudo sh l2hcount-bundle/install.sh", args.output.name)


if __name__ == "__main__":
    run_command(main)
