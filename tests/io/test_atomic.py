import errno

import pytest

from multicourse import MulticourseError
from multicourse.io.atomic import new_file, new_folder, remove_written, write_text
from multicourse.io.ledger import LEDGER, Ledger, recording
from tests.support import tree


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
