import errno
import os
import sys

import pytest

from multicourse import MulticourseError
from multicourse.io.atomic import new_contents, new_file, new_folder, remove_written, write_text
from multicourse.io.ledger import LEDGER, Ledger, recording
from tests.support import start, tree


def test_of_two_writers_each_keeps_its_own_rows(tmp_path):
    out = tmp_path / "out.csv"
    slower = new_file(out)
    slower.__enter__().write_text("slower")
    write_text(out, "faster")
    with pytest.raises(MulticourseError, match=r"Another job wrote .*out-2\.csv"):
        slower.__exit__(None, None, None)
    assert tree(tmp_path) == {"out.csv": "faster", "out-2.csv": "slower"}


def test_a_full_disk_names_the_file_and_leaves_the_old_one(tmp_path):
    write_text(tmp_path / "out.csv", "old")
    with pytest.raises(OSError, match=r"No space.*/out\.csv"), new_file(tmp_path / "out.csv"):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert tree(tmp_path) == {"out.csv": "old"}


def test_a_new_folder_replaces_our_files_and_keeps_the_users(tmp_path):
    with recording(tmp_path):
        with new_folder(tmp_path / "model") as folder:
            (folder / "stale").write_text("ours")
        (tmp_path / "model/notes").write_text("theirs")
        (tmp_path / "model/README.md").write_text("theirs too")
        with new_folder(tmp_path / "model") as folder:
            (folder / "README.md").write_text("ours")
        assert tree(tmp_path / "model") == {"README.md": "ours", "README-2.md": "theirs too", "notes": "theirs"}
        remove_written(tmp_path / "model")
    assert tree(tmp_path / "model") == {"README-2.md": "theirs too", "notes": "theirs"}


def test_a_ledger_from_elsewhere_cannot_name_a_file_outside_its_folder(tmp_path):
    run, outside = tmp_path / "run", tmp_path / "outside"
    for folder in (run, outside):
        folder.mkdir()
        (folder / "file").write_text("")
    (run / "link").symlink_to(outside)
    (run / LEDGER).write_text(f'"../outside/file"\n"{outside}/file"\n"link/file"\n".."\n"."\n"file"\n"cut sho')
    assert Ledger(run).entries() == {run / "file"}


def test_new_files_get_the_umask_and_a_replaced_one_keeps_its_mode_and_its_link(tmp_path):
    before = os.umask(0o027)
    try:
        with new_folder(tmp_path / "model") as folder:
            (folder / "weights").touch(0o600)
    finally:
        os.umask(before)
    (private := tmp_path / "private.csv").touch(0o600)
    (link := tmp_path / "link.csv").symlink_to(private)
    write_text(link, "new")
    assert [path.stat().st_mode & 0o777 for path in (tmp_path / "model/weights", private)] == [0o640, 0o600]
    assert (link.is_symlink(), private.read_text()) == (True, "new")

    with recording(tmp_path):  # a run may have come from anyone
        write_text(link, "a run's")
    assert private.read_text() == "new"


def test_a_file_that_was_edited_is_set_aside(tmp_path):
    with recording(tmp_path):
        for name in ("replaced.md", "removed.md", "untouched.md"):
            write_text(tmp_path / name, "ours")
        for name in ("replaced.md", "removed.md"):
            (tmp_path / name).write_text("mine")
        write_text(tmp_path / "replaced.md", "new")
        remove_written(tmp_path / "removed.md")
        write_text(tmp_path / "untouched.md", "new")
    assert tree(tmp_path) == {
        "replaced.md": "new",
        "replaced-2.md": "mine",
        "removed-2.md": "mine",
        "untouched.md": "new",
    }


@pytest.mark.parametrize("writer", [new_file, new_contents])
def test_what_a_killed_writer_left_goes_with_the_next(tmp_path, writer):
    out = tmp_path / "out"
    code = f"from multicourse.io.atomic import *\nwith {writer.__name__}(Path({str(out)!r})): os._exit(9)"
    assert start([sys.executable, "-c", code], stdout=None, stderr=None).wait() == 9
    assert len(list(tmp_path.rglob("*.partial"))) == 1
    with writer(out):
        pass
    assert list(tmp_path.rglob("*.partial")) == []
