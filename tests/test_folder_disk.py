"""A pulled folder loses and exposes nothing: through kills, power cuts, mounts, and upgrades from format 1."""

import errno
import fcntl
import itertools
import json
import os
import shutil
import stat
import struct
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
from folders import files_in, indexed, step_of, stored, texts, write
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from mx_plugins import ConfigError, MxError
from mx_plugins.checkpoint import disk
from mx_plugins.checkpoint.folder import Folder
from mx_plugins.checkpoint.folder_index import INDEX

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
ASSETS = {
    1: {"config.json": '{\n  "model": 1\n}', "tokenizer.json": "one", "chat_template.jinja": "one"},
    2: {"config.json": '{\n  "model": 2\n}', "tokenizer.json": "two", "vocab.txt": "two"},
}
ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"


def pull(folder, step, assets=None):
    """Version `step` is three files, full of that number."""
    write(folder, {name: torch.full((100,), float(step)) for name in "abc"}, step, assets, file_bytes=1)


def steps_in(tensors):
    return {int(value) for tensor in tensors for value in tensor.unique()}


def assert_at(folder, step):
    assert step_of(folder) == step and stored(folder).keys() == set("abc")
    assert steps_in(stored(folder).values()) == {step}


def beside(folder):
    return {file.name for file in folder.parent.iterdir()} - {folder.name, f".{folder.name}.lock"}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "models" / "m"


@pytest.fixture
def assets(tmp_path):
    return {number: files_in(tmp_path / f"assets{number}", files) for number, files in ASSETS.items()}


@contextmanager
def before_each_change(action):
    """Call `action` before each call that changes a directory, or syncs, on this thread."""
    changes = {os.rename, os.unlink, os.link, os.mkdir, os.rmdir, os.fsync, os.chmod}
    sys.setprofile(lambda _, event, function: event == "c_call" and function in changes and action())
    try:
        yield
    finally:
        sys.setprofile(None)


def cannot_exchange(*_):
    raise OSError(errno.EINVAL, "as on NFS")


def assert_no_loader_is_misled(folder, one_step):
    step = step_of(folder)
    assert steps_in(indexed(folder).values()) == {step} and indexed(folder).keys() == set("abc")
    found = {name: text for name, text in texts(folder).items() if name in ASSETS[1] | ASSETS[2]}
    assert found == ASSETS[step] or ("config.json" not in found and not one_step)
    with suppress(*() if one_step else [SafetensorError]):
        listed = [tensor for file in folder.glob("*.safetensors") for tensor in load_file(file).values()]
        assert steps_in(listed) == {step} and len(listed) == 3


def assert_recovers(folder, mine):
    """Merely opening it, as a pull does before it waits for a trainer, leaves one whole version and no litter."""
    with Folder(folder, None, 1):
        step = step_of(folder)
        assert_at(folder, step)
        assert texts(folder) == ASSETS[step] | mine and beside(folder) == set()
        assert len(os.listdir(folder)) == 4 + len(texts(folder))
    return step


@pytest.mark.parametrize("case", ["alone", "with the user's file", "on NFS"])
def test_a_kill_at_any_point_leaves_one_version(tmp_path, out, assets, monkeypatch, case):
    if case == "on NFS":
        monkeypatch.setattr(disk, "exchange", cannot_exchange)
    pull(out, 1, assets[1])
    mine = {"notes": "mine"} if case == "with the user's file" else {}
    files_in(out, mine).chmod(0o710)
    inode, kills = out.stat().st_ino, []

    def kill():
        kills.append(tmp_path / f"kill{len(kills)}")
        subprocess.run(["cp", "-a", out.parent, kills[-1]], check=True)

    with before_each_change(kill):
        pull(out, 2, assets[2])
    assert out.stat().st_ino == inode
    monkeypatch.setattr(os, "fsync", lambda _: None)
    steps = []
    for parent in kills:
        assert_no_loader_is_misled(parent / "m", one_step=case == "alone")
        assert texts(parent / "m").items() >= mine.items()
        assert all(each.stat().st_mode & 0o067 == 0 for each in parent.iterdir() if each.is_dir())
        steps.append(assert_recovers(parent / "m", mine))
    assert steps == sorted(steps) and steps.count(1) > 5 and steps.count(2) > 5


@pytest.mark.parametrize("start", ["absent", "empty", "pulled"])
@pytest.mark.parametrize("tidied", [False, True])
def test_a_pull_carries_on_after_a_kill(tmp_path, out, assets, monkeypatch, start, tidied):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    (out.parent if start == "absent" else out).mkdir(parents=True)
    if start == "pulled":
        pull(out, 1, assets[1])
    copies = (tmp_path / f"kill{number}" for number in itertools.count())
    with before_each_change(lambda: subprocess.run(["cp", "-a", out.parent, next(copies)], check=True)):
        pull(out, 2, assets[2])
    for parent in tmp_path.glob("kill*"):
        if tidied:
            shutil.rmtree(parent / ".m.partial", ignore_errors=True)
        pull(parent / "m", 3, assets[1])
        assert_at(parent / "m", 3)
        assert texts(parent / "m") == ASSETS[1] and beside(parent / "m") == set()


def test_an_interrupt_at_any_point_leaves_one_version(out, assets, monkeypatch):
    monkeypatch.setattr(disk, "sync", lambda _: None)
    for number in itertools.count():
        pull(out, 1, assets[1])
        calls = itertools.count()

        def interrupt(calls=calls, number=number):
            if next(calls) == number:
                raise KeyboardInterrupt

        with suppress(KeyboardInterrupt), before_each_change(interrupt):
            pull(out, 2, assets[2])
            break
        assert_no_loader_is_misled(out, one_step=True)
    assert number > 20


def test_what_the_user_does_at_any_point_is_kept(out, monkeypatch):
    monkeypatch.setattr(os, "fsync", os.fstat)
    pull(out, 1)
    for number in itertools.count():
        out.chmod(0o755)
        calls = itertools.count()

        def meddle(calls=calls, number=number):
            if next(calls) == number:
                files_in(out / "logs", {"a": "mine"})
                out.chmod(0o700)

        with before_each_change(meddle):
            pull(out, 2)
        if next(calls) <= number:
            break
        assert texts(out / "logs") == {"a": "mine"} and beside(out) == set()
        assert stat.S_IMODE(out.stat().st_mode) == 0o700
        shutil.rmtree(out / "logs")
    assert number > 20


def test_assets_are_replaced_but_the_users_files_and_edits_are_kept(out, assets):
    pull(out, 1, assets[1])
    mine = {"vocab.txt": "added", "tokenizer.json": "edited", "results.json": "added"}
    files_in(out, mine)
    (out / "merges.txt").symlink_to("nowhere")
    files_in(assets[2], {"merges.txt": "two", "adapter_config.json": "{}", "hf_quant_config.json": "{}"})
    pull(out, 2, assets[2])
    assert texts(out) == {"config.json": ASSETS[2]["config.json"]} | mine and (out / "merges.txt").is_symlink()
    pull(out, 3)
    pull(out, 4, assets[1])
    assert texts(out) == ASSETS[1] | mine
    (out / "tokenizer.json").unlink()
    pull(out, 5, assets[1])
    pull(out, 6, out)
    assert texts(out) == mine | ASSETS[1]


def acl(user, permissions):
    """As `setfacl -m u:USER:PERMISSIONS,g::-,o::-` stores it."""
    entries = [(0x01, 7, -1), (0x02, permissions, user), (0x04, 0, -1), (0x10, permissions, -1), (0x20, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def access(path):
    status = path.stat()
    return status.st_mode, status.st_uid, status.st_gid, {name: os.getxattr(path, name) for name in os.listxattr(path)}


@needs_root
@pytest.mark.parametrize("acls", [False, True])
def test_the_folder_and_its_files_keep_their_owner_and_access(out, assets, acls):
    out.mkdir(parents=True)
    os.chown(out, 1234, 4321)
    out.chmod(0o2750)
    os.setxattr(out.parent, DEFAULT_ACL, acl(666, 7))
    if acls:
        os.setxattr(out, ACL, acl(77, 5))
        os.setxattr(out, DEFAULT_ACL, acl(77, 5))
    before = access(out)
    (out / "probe").touch()
    mode, _, group, attributes = access(out / "probe")
    (out / "probe").unlink()

    def look():
        assert access(out) == before
        for other in out.parent.glob(".*/"):
            bits, *rest = access(other)
            assert bits & 0o077 == 0 or (bits | stat.S_ISGID, *rest) == before

    for step in (1, 2):
        with before_each_change(look):
            pull(out, step, assets[step])
        assert [access(file) for file in out.iterdir()] == [(mode, 1234, group, attributes)] * 7
    look()


def test_files_that_were_made_private_stay_so(out, assets):
    pull(out, 1, assets[1])
    for file in out.iterdir():
        file.chmod(0o600)
    pull(out, 2, assets[2])
    assert {file.stat().st_mode & 0o777 for file in out.iterdir()} == {0o600}


def write_format_1(folder, step, files, tag="0123abcd"):
    """A folder exactly as mx-plugins 0.1.0 wrote it."""
    folder.mkdir(parents=True)
    weight_map = {name: f"model-{tag}-{number:05}-of-00003.safetensors" for number, name in enumerate("abc", 1)}
    for name, file in weight_map.items():
        save_file({name: torch.full((100,), float(step))}, folder / file, {"format": "pt"})
    files_in(folder, files)
    metadata = {"total_size": 1200, "mx_plugins": {"version_id": "m-1", "step": step}}
    (folder / INDEX).write_text(json.dumps({"metadata": metadata, "weight_map": weight_map}, indent=2))


@pytest.mark.parametrize("first", [None, 1])
def test_a_folder_of_format_1_is_carried_on(out, assets, first):
    write_format_1(out, 1, ASSETS[1] | {"results.json": "mine"})
    mine = {"results.json": "mine", "generation_config.json": "added later"}
    files_in(out, {"generation_config.json": "added later"})
    os.utime(out / "generation_config.json", (time.time() + 1,) * 2)
    pull(out, 2, assets.get(first))
    assert_at(out, 2)
    assert texts(out) == ASSETS[1] | mine
    pull(out, 3, assets[2])
    set_aside = {} if first else {f"{name}.old": text for name, text in ASSETS[1].items()}
    assert texts(out) == ASSETS[2] | mine | set_aside and beside(out) == set()


@pytest.mark.parametrize("crash", ["after the swap", "between two renames", "in a power cut"])
def test_what_a_crashed_pull_of_format_1_left_is_carried_on(out, crash):
    old = {"after the swap": ".m.partial", "between two renames": ".m.89abcdef", "in a power cut": "m"}[crash]
    write_format_1(out.with_name(old), 1, {})
    files_in(out.with_name(old) / "logs", {"a": "mine"})
    if crash == "in a power cut":
        for file in out.glob("model*"):
            file.write_bytes(b"")
    else:
        write_format_1(out if crash == "after the swap" else out.with_name(".m.partial"), 2, {}, "aaaaaaaa")
    pull(out, 3)
    assert_at(out, 3)
    assert texts(out / "logs") == {"a": "mine"} and beside(out) == set()


def test_a_newer_format_and_a_link_in_the_leftovers_place_are_left_alone(tmp_path, out):
    pull(out, 1)
    out.with_name(".m.partial").symlink_to(files_in(tmp_path / "thesis", {"a": "mine"}))
    with pytest.raises(MxError, match=r"Not a directory: .*\.m\.partial"):
        pull(out, 2)
    assert texts(tmp_path / "thesis") == {"a": "mine"}
    out.with_name(".m.partial").unlink()
    (out / INDEX).write_text((out / INDEX).read_text().replace('"format": 2', '"format": 3'))
    with pytest.raises(ConfigError, match="newer mx-plugins"):
        pull(out, 2)
    assert_at(out, 1)


def run(*command):
    subprocess.run(command, check=True)


def among_mounts(root):
    out, volume = root / "models" / "m", files_in(root / "volume", {"results": "mine"})
    assets = {number: files_in(root / f"assets{number}", files) for number, files in ASSETS.items()}
    pull(out, 1, assets[1])
    run("mount", "--bind", out, files_in(root / "container", {}))
    pull(out, 2, assets[1])
    assert_at(root / "container", 2)
    with pytest.raises(ConfigError, match="mounted folder"):
        pull(root / "container", 3)

    run("mount", "--bind", volume, files_in(out / "evals", {}))
    run("mount", "-t", "tmpfs", "none", files_in(out / "deep" / "cache", {}))
    files_in(out / "deep" / "cache", {"a": "mine"})
    run("mount", "--bind", assets[1] / "chat_template.jinja", out / "chat_template.jinja")
    pull(out, 3, assets[2])
    assert_at(out, 3)
    assert texts(out / "evals") == {"results": "mine"} and texts(out / "deep" / "cache") == {"a": "mine"}
    assert texts(out) == ASSETS[1] | ASSETS[2] and beside(out) == set()

    out.rename(out.with_name(".m.partial"))  # Where a pull of format 1 would have stranded it.
    pull(out, 4)
    (recovered,) = beside(out)
    assert texts(out.with_name(recovered) / "evals") == texts(volume) == {"results": "mine"}


def through_power_cuts(root):
    disk_root, image = files_in(root / "disk", {}), root / "image"
    out = disk_root / "new" / "m"
    assets = {number: files_in(root / f"assets{number}", files) for number, files in ASSETS.items()}
    run("truncate", "-s", "16M", image)
    run("mkfs.ext4", "-q", image)
    run("mount", "-o", "loop", image, disk_root)

    def cut(flags):
        """EXT4_IOC_SHUTDOWN. With 1 the journal has reached the disk, with 2 it has not; unsynced data never has."""
        descriptor = os.open(disk_root, os.O_RDONLY)
        fcntl.ioctl(descriptor, 0x8004587D, struct.pack("I", flags))
        os.close(descriptor)

    def restart():
        run("umount", disk_root)
        run("mount", "-o", "loop", image, disk_root)

    for mine in ({}, {"notes": "mine"}):
        for number in itertools.count(0, 3):
            pull(out, 1, assets[1])
            cut(2)
            restart()
            assert_at(out, 1)
            files_in(out, mine)
            run("sync", "-f", out)
            calls = itertools.count()
            with suppress(MxError), before_each_change(lambda: next(calls) == number and cut(1 + number % 2)):  # noqa: B023
                pull(out, 2, assets[2])
            restart()
            assert_no_loader_is_misled(out, one_step=not mine)
            assert_recovers(out, mine)
            if next(calls) <= number:
                break
        assert number > 20


def as_another_user(root):
    """A member of the folder's group, who can give nothing away."""
    root.chmod(0o777)
    os.chdir("/")
    run("mount", "--bind", root, "/mnt")  # The test's own folder is closed to others.
    out = files_in(Path("/mnt/m"), {})
    os.chown(out, 1234, 4321)
    out.chmod(0o2770)
    before = access(out)
    os.setgroups([4321])
    os.setgid(999)
    os.setuid(999)
    for step in (1, 2):
        pull(out, step)
        assert_at(out, step)
        assert access(out) == before and {file.stat().st_gid for file in out.iterdir()} == {4321}
    assert beside(out) == set()


@needs_root
@pytest.mark.parametrize("scenario", [among_mounts, through_power_cuts, as_another_user])
def test_in_a_mount_namespace(tmp_path, scenario):
    """Its mounts and loop devices go with the namespace."""
    if subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("needs mount namespaces")
    if scenario is through_power_cuts and not (shutil.which("mkfs.ext4") and Path("/dev/loop-control").exists()):
        pytest.skip("needs mkfs.ext4 and loop devices")
    run("unshare", "--mount", sys.executable, __file__, scenario.__name__, tmp_path)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
