#!/bin/sh
# Boots a fake board. Run it as PID 1 of new mount, PID, UTS, IPC and cgroup namespaces.
# The board's root is a copy-on-write overlay of this machine's files, stored in the directory $1. $2 is the
# site-packages directory that replaces JetPack's packages. Only systemd, journald, D-Bus and sshd are started.
set -eu
overlay_directory=$1
root=$overlay_directory/root
mkdir -p "$overlay_directory/upper" "$overlay_directory/work" "$root"
mount -t overlay overlay -o "lowerdir=/,upperdir=$overlay_directory/upper,workdir=$overlay_directory/work" "$root"
cd "$root"
mount -t proc proc proc
mount --bind -o ro proc/sys proc/sys
mount --bind -o ro /sys sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
mount -t tmpfs -o mode=755 tmpfs run
mount -t tmpfs -o mode=755 tmpfs dev
for device in null zero random urandom; do touch "dev/$device" && mount --bind "/dev/$device" "dev/$device"; done
mkdir -p usr/local/lib/jetpack
mount --bind -o ro "$2" usr/local/lib/jetpack
pivot_root . mnt
umount -l /mnt

if [ ! -e /etc/nv_tegra_release ]; then
    echo '# R36 (release), REVISION: 4.3, GCID: 38968081, BOARD: generic, EABI: aarch64' >/etc/nv_tegra_release
    echo 0123456789abcdef0123456789abcdef >/etc/machine-id
    ldconfig
    useradd --create-home --groups sudo jetson
    echo "jetson:$SUDO_PASSWORD" | chpasswd
    for unit in systemd-journald.service systemd-journald.socket; do cp "/lib/systemd/system/$unit" /etc/board-units; done
    rm -rf /etc/systemd/system /lib/systemd/system-generators /var/log/journal
    mv /etc/board-units /etc/systemd/system
fi
mkdir /run/sshd
exec env -i container=test SYSTEMD_UNIT_PATH=/etc/systemd/system setpriv \
    --bounding-set=-sys_module,-sys_time,-sys_boot,-net_admin /lib/systemd/systemd --unit=multi-user.target
