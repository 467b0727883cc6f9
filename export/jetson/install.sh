#!/bin/sh
# Verifies and installs the bundle that contains this script.
# When invoked through the l2hcount-board symlink, it runs a management command instead.
set -eu

exit_with_error() {
    echo "error: $1" >&2
    exit 1
}

bundle_directory=$(dirname "$(readlink -f "$0")")
python=/usr/bin/python3  # Use JetPack's Python, regardless of PATH.
PATH=$PATH:/usr/sbin:/sbin

"$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
    exit_with_error "$python is older than 3.10; l2hcount needs JetPack 6 or 7, or for --root Ubuntu 22.04 or later"
if [ "${0##*/}" != l2hcount-board ]; then
    checksum_errors=$(cd "$bundle_directory" && sha256sum --check --quiet --strict SHA256SUMS 2>&1) ||
        exit_with_error "the bundle is corrupt ($(echo "$checksum_errors" | head -n 1)); copy and unpack it again"
    set -- install "$@"
fi
exec "$python" -I -B -c 'import runpy, sys
sys.path.insert(0, sys.argv.pop(1))
runpy.run_module("export.jetson.manage", run_name="__main__")' "$bundle_directory/packages" "$@"
