#!/usr/bin/env bash
# Installs a real JetPack 6 bundle in an aarch64 root under qemu-user with no network, counts the demo clip and writes
# the INT8 graph. The root is Debian 12's base system with conda-forge's Python 3.10 (without pip and ensurepip), and
# wheels of numpy 1.21.5 and OpenCV 4.8.0 in place of JetPack's. It has no GPU, TensorRT or systemd.
#   sudo tests/export/jetson/emulate.sh BUNDLE DIRECTORY
# Needs debootstrap, qemu-user-static, micromamba, pip and Linux 6.7 (for a private binfmt_misc). DIRECTORY is reused.
set -euo pipefail
bundle=$(realpath "$1") root=$(realpath -m "$2")

if [ "${3:-}" != --inside ]; then
    if [ ! -e "$root/.made" ]; then
        [ ! -e "$root" ] || { echo "error: $root exists already; give a new directory" >&2; exit 1; }
        debootstrap --foreign --arch=arm64 --variant=minbase bookworm "$root" >/dev/null  # This only extracts packages.
        rm -r "$root/proc" && mkdir "$root/proc"  # In a container, debootstrap creates a symlink there.
        micromamba create -yq --no-pyc --always-copy -p "$root/opt/python" --platform linux-aarch64 -c conda-forge python=3.10
        library=$root/opt/python/lib/python3.10
        rm -rf "$library"/{ensurepip,site-packages/*}
        python3 -m pip install -q --no-deps --no-compile --only-binary=:all: --python-version=3.10 \
            --platform=manylinux2014_aarch64 --target="$library/site-packages" numpy==1.21.5 opencv-python-headless==4.8.0.74
        ln -s /opt/python/bin/python3.10 "$root/usr/bin/python3"
        for table in passwd group; do cp "$root/usr/share/base-passwd/$table.master" "$root/etc/$table"; done
        echo '# R36 (release), REVISION: 4.3, BOARD: generic, EABI: aarch64' >"$root/etc/nv_tegra_release"
        touch "$root/.made"
    fi
    # A user namespace has its own binfmt_misc. Every ID maps to itself, so that the service user can be created.
    unshare --user sh -c 'until grep -q . /proc/self/gid_map; do sleep 0.1; done; exec "$@"' sh \
        unshare --mount --net --pid --kill-child bash "$0" "$bundle" "$root" --inside &
    until [ "$(readlink /proc/$!/ns/user)" != "$(readlink /proc/$$/ns/user)" ]; do sleep 0.1; done
    for map in uid_map gid_map; do echo '0 0 65536' >"/proc/$!/$map"; done
    wait $!
    exit
fi

mount -t proc proc "$root/proc"
mount --rbind /sys "$root/sys"
mount --rbind /dev "$root/dev"
mount -t binfmt_misc binfmt_misc "$root/proc/sys/fs/binfmt_misc"
cat /usr/lib/binfmt.d/qemu-aarch64.conf >"$root/proc/sys/fs/binfmt_misc/register"
cp "$bundle" "$root/tmp/bundle.tar.gz"
# The Cortex-A76 has the instructions of Orin's A78AE. Frames are small, since emulated arithmetic is very slow.
env -i PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin QEMU_CPU=cortex-a76 chroot "$root" sh -exc '
    cd /tmp && uname -m && tar -xzf bundle.tar.gz
    sh l2hcount-bundle/install.sh --allow-cpu
    l2hcount-board run stream --camera demo --size 96x64 --json >counts.jsonl
    test "$(grep -c "\"ok\"" counts.jsonl)" = 100 && tail -n 1 counts.jsonl
    l2hcount-board run stream --camera demo --max-frames 1 --json  # People are resolvable only at full resolution.
    l2hcount-board run build_engine --int8 --onnx-only --size 96x64 -o int8.onnx
    /opt/l2hcount/current/venv/bin/python -Ic "import cuda.bindings.driver, runtime.outputs.mqtt, runtime.web.server"
    l2hcount-board doctor || true  # It exits with 1 because there is no GPU.
'
