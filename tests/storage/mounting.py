"""Small file systems of each kind, on images and folders of a test's own."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

ROOM = 8 << 20


def run_or_skip(*command):
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]}")
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"needs the right to mount a small file system: {done.stderr.strip()}")


class Mounter:
    """Each method gives a mount point. An unmount also detaches the image's loop device."""

    def __init__(self, scratch, cleanup):
        self._scratch, self._cleanup = scratch, cleanup

    def _mount(self, *command):
        folder = Path(tempfile.mkdtemp(prefix="mount-", dir=self._scratch))
        run_or_skip(*command, folder)
        self._cleanup.callback(subprocess.run, ["umount", "--lazy", folder], check=True)
        return folder

    def _image(self, size, *mkfs):
        image = Path(tempfile.mkdtemp(dir=self._scratch)) / "image"
        image.touch()
        self._cleanup.callback(image.unlink)
        os.truncate(image, size)
        run_or_skip(*mkfs, image)
        return self._mount("mount", "-o", "loop", image)

    def tmpfs(self):
        return self._mount("mount", "-t", "tmpfs", "-o", f"size={ROOM}", "none")

    def ext4(self):
        return self._image(ROOM, "mkfs.ext4", "-q", "-m", 0, "-b", 1024)

    def xfs(self):
        return _with_little_room(self._image(300 << 20, "mkfs.xfs", "-q"))

    def btrfs(self):
        # With the default nodes, the padding may leave too little room for metadata to make a file.
        mkfs = "mkfs.btrfs", "-q", "-m", "single", "--nodesize", 4096
        return _with_little_room(self._image(120 << 20, *mkfs))

    def overlay(self, lower=None):
        """Its `upper` layer is left in an attribute."""
        disk = self.tmpfs()
        self.upper, work, empty = folders = [disk / name for name in ("upper", "work", "empty")]
        for folder in folders:
            folder.mkdir()
        layers = f"lowerdir={lower or empty},upperdir={self.upper},workdir={work}"
        return self._mount("mount", "-t", "overlay", "-o", layers, "none")

    def fuse(self, source=None, *options):
        """Its locks and its cache are its own, like those of one host of a network."""
        return self._mount("bindfs", "--no-allow-other", *options, source or self.tmpfs())


def _with_little_room(disk):
    """These cannot be made small, and would take long to fill."""
    with open(disk / "padding", "wb") as file:
        os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(disk).free - ROOM)
    return disk
