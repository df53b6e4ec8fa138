import errno
import os
import shutil
import stat
from pathlib import Path

import pytest

from kvrelay.core.errors import StartupError
from kvrelay.workers.engine.tiers.copies import File
from kvrelay.workers.offload import block_files
from kvrelay.workers.offload.block_files import BlockFiles
from kvrelay.workers.offload.disk_folder import DiskFolder

OURS, THEIRS = "a" * 32, "b" * 32
BLOCK_BYTES, SPACE = 64, 2 * 4096 + 128
SIZES = [1, 2]  # Blocks in an entry, by group.
FIXTURE_V1 = Path(__file__).with_name("disk_v1")


def entry(number, group=0):
    return File(bytes([number] * 16), group), [
        memoryview(bytes([number + at] * BLOCK_BYTES)) for at in range(SIZES[group])
    ]


def read(files, file):
    blocks = [memoryview(bytearray(BLOCK_BYTES)) for _ in range(SIZES[file.group])]
    return blocks if files.read(file, blocks) else None


@pytest.fixture
def start(tmp_path):
    """Each call is a restart, unless `beside` keeps the earlier ones running."""
    folders = []

    def start(fingerprint=OURS, room=100, beside=False, cluster="kvrelay"):
        while folders and not beside:
            folders.pop().close()
        folders.append(folder := DiskFolder(str(tmp_path / "cache")))
        with folder.opening():
            files = BlockFiles(
                folder, folder.claim_store(cluster, fingerprint), fingerprint, (0, 1), BLOCK_BYTES, room * SPACE
            )
            return files, [file for file, _ in files.scan(SIZES)]

    yield start
    for folder in folders:
        folder.close()


def stored(tmp_path):
    return sorted(it for it in tmp_path.glob("cache/*/v1/store-*/*/*"))


def test_files_of_version_1_are_read(tmp_path, start):
    shutil.copytree(FIXTURE_V1, tmp_path / f"cache/kvrelay-{os.getuid()}/v1")
    files, found = start()
    assert sorted(file.key for file in found if not file.group) == [bytes([1] * 16)] and len(found) == 2
    assert [read(files, file) for file, _ in (entry(1), entry(2, 1))] == [entry(1)[1], entry(2, 1)[1]]
    assert DiskFolder(str(tmp_path / "cache")).key() == bytes(range(40))


def test_entries_outlive_a_restart_and_only_their_owner_can_read_them(tmp_path, start):
    umask = os.umask(0)
    try:
        files, _ = start()
        DiskFolder(str(tmp_path / "cache")).key()
        assert files.write(*entry(1)) and files.write(*entry(2, 1))
    finally:
        os.umask(umask)
    assert {stat.S_IMODE(it.stat().st_mode) for it in (tmp_path / "cache").rglob("*")} == {0o600, 0o700}
    (top := next((tmp_path / "cache").iterdir())).chmod(0o770)
    files, found = start()
    assert len(found) == 2 and read(files, entry(2, 1)[0]) == entry(2, 1)[1] and top.stat().st_mode & 0o77 == 0


def flip(at):
    def damage(file, _):
        content = bytearray(file.read_bytes())
        content[at] ^= 1
        file.write_bytes(content)

    return damage


DAMAGE = {
    **{f"a bit of byte {at}": flip(at) for at in (0, 8, 12, 16, 32, 4096, -1)},
    "cut": lambda file, _: os.truncate(file, 4096 + 50),
    "empty": lambda file, _: file.write_bytes(b""),
    "zeros": lambda file, _: file.write_bytes(bytes(file.stat().st_size)),
    "another block's": lambda file, other: shutil.copy(other, file),
    "deleted": lambda file, _: file.unlink(),
    "a link": lambda file, other: (file.rename(other), file.symlink_to(other)),
    "a pipe": lambda file, _: (file.unlink(), os.mkfifo(file)),
    "its folder deleted": lambda file, _: shutil.rmtree(file.parents[4]),
}


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_cut_or_foreign_file_is_a_miss_and_can_be_written_again(tmp_path, start, damage, restarts):
    files, _ = start()
    files.write(*entry(1))
    files.write(*entry(2))
    damage(*stored(tmp_path))
    files = start()[0] if restarts else files
    assert read(files, entry(1)[0]) is None
    assert files.write(*entry(1)) and read(files, entry(1)[0]) == entry(1)[1]


def test_another_models_file_under_the_same_name_is_a_miss(tmp_path, start):
    start(THEIRS)[0].write(*entry(1))
    files, found = start()
    [theirs] = stored(tmp_path)
    shutil.copy(theirs, theirs.parents[1] / f"{OURS}-0")
    assert not found and read(files, entry(1)[0]) is None


def test_workers_that_run_together_have_a_store_each_and_get_their_own_back(start):
    for number, fingerprint in enumerate([OURS, THEIRS, OURS]):
        start(fingerprint, beside=True)[0].write(*entry(number))
    found = [start(THEIRS)[1], start(beside=True)[1], start(beside=True)[1]]
    assert found[0] == [entry(1)[0]] and sorted(it.key for [it] in found[1:]) == [entry(0)[0].key, entry(2)[0].key]


def test_a_cluster_of_another_name_leaves_a_stopped_ones_files_alone(start):
    start()[0].write(*entry(1))
    start(THEIRS, room=1, cluster="kv")[0].write(*entry(2))
    assert start()[1] == [entry(1)[0]]


def test_a_file_that_was_used_since_is_found_as_the_newer_one(start):
    files, _ = start()
    for number in range(3):
        files.write(*entry(number))
    files.touch([entry(1)[0], entry(0)[0]])
    assert start()[1] == [entry(number)[0] for number in (2, 1, 0)]


def test_another_models_files_count_towards_the_bound_and_go_first_and_a_users_own_stay(tmp_path, start):
    files, _ = start(THEIRS)
    for number in range(4):
        files.write(*entry(number))
    keepsakes = [tmp_path / "cache/notes.txt", stored(tmp_path)[0].with_name("notes.txt")]
    for file in keepsakes:
        file.write_text("mine")
    files, _ = start(room=5)
    for number in range(3):
        files.write(*entry(number))
    assert [it.parent.name[0] for it in stored(tmp_path) if it not in keepsakes] == [*"aaabb"]
    assert len(start(room=2)[1]) == 2 == len(stored(tmp_path)) - 1
    assert all(file.read_text() == "mine" for file in keepsakes)


def test_a_full_disk_leaves_no_part_of_a_file_and_warns_once(tmp_path, start, monkeypatch, caplog):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    files, _ = start()
    monkeypatch.setattr(block_files, "make_header", fail)
    assert not files.write(*entry(1)) and not files.write(*entry(2)) and not stored(tmp_path)
    assert caplog.text.count("No space left") == 1
    monkeypatch.setattr(DiskFolder, "claim_store", fail)
    assert start() is None and "This worker has no disk tier" in caplog.text


def test_a_folder_that_cannot_be_used_is_refused_by_name(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / f"kvrelay-{os.getuid()}").symlink_to(tmp_path)
    for folder, cause in ((tmp_path / "file/cache", "Not a directory"), (tmp_path, "is a link")):
        with pytest.raises(StartupError, match=f"--kv-disk-dir {folder} .*{cause}"), DiskFolder(str(folder)).opening():
            DiskFolder(str(folder)).key()


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT, errno.EIO])
def test_a_disk_with_no_room_for_the_folder_does_not_stop_the_start(tmp_path, monkeypatch, caplog, code):
    def refuse(*args, **options):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "mkdir", refuse)
    folder = DiskFolder(str(tmp_path))
    for use in (folder.key, lambda: folder.claim_store("kvrelay", OURS)):
        caplog.clear()
        with folder.opening():
            use()
        assert f"{os.strerror(code)}. This worker has no disk tier." in caplog.text


def test_nodes_settle_on_the_oldest_key_and_a_cut_one_is_replaced(tmp_path):
    first, second = (DiskFolder(str(tmp_path / name)) for name in ("first", "second"))
    for folder in (first, second):
        folder.make()
    older, newer = first.key(), second.key()
    assert older < newer and (first.key(newer), second.key(older), second.key()) == (older, older, older)
    os.truncate(first.path / "key", 3)
    assert older < first.key() == first.key()
