import os

import datasets
import pyarrow
import pytest
from pyarrow import parquet

from multicourse.errors import InputError
from multicourse.io.hub import HubDataSet, could_be_on_hub, data_set_records
from tests.loopback_hub import NAME, commit_of, serving


def write_data_set(folder, word):
    folder.mkdir(exist_ok=True)
    (folder / "README.md").write_text("A data set.")
    schema = datasets.Features(
        text=datasets.Value("string"), label=datasets.ClassLabel(names=["no", "yes"])
    ).arrow_schema
    for split in ("train", "test"):
        table = pyarrow.table({"text": [word, split], "label": [1, -1]}, schema)
        parquet.write_table(table, folder / f"{split}-00000-of-00001.parquet")
    return folder


def rows_of(location, split, **options):
    rows = HubDataSet(str(location), None, "--data").load(split, **options)
    return [tuple(record.values.values()) for record in data_set_records(rows, "rows")]


@pytest.mark.parametrize("streaming", [False, True])
def test_only_the_split_and_the_revision_asked_for_are_fetched(tmp_path, streaming):
    new, old = write_data_set(tmp_path / "new", "new"), write_data_set(tmp_path / "old", "old")
    with serving(tmp_path, main=new, **{"refs/convert/parquet": old}) as hub:
        assert could_be_on_hub(f"{NAME}@refs/convert/parquet")
        assert rows_of(NAME, "test", streaming=streaming) == [("new", "yes"), ("test", None)]
        assert rows_of(f"{NAME}@refs/convert/parquet", "test", streaming=streaming)[0] == ("old", "yes")
        assert not [path for _, path in hub.requests if "train-" in path]
        with pytest.raises(InputError, match="lost"):
            HubDataSet(f"{NAME}@lost", None, "--data").splits()


def test_a_fetched_split_opens_offline(tmp_path):
    folder = write_data_set(tmp_path / "data", "word")
    with serving(tmp_path, main=folder) as hub:
        assert HubDataSet(NAME, None, "--data").splits() == ["train", "test"]
        fetched = rows_of(NAME, "test")
        hub.go_offline()
        data_set = HubDataSet(NAME, None, "--data")
        assert (data_set.version, data_set.splits(), rows_of(NAME, "test")) == (commit_of(folder), ["test"], fetched)


def test_a_folder_that_changed_but_kept_its_sizes_and_times_is_read_again(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    for word in ("old", "new"):
        for file in write_data_set(tmp_path / "data", word).iterdir():
            os.utime(file, (1, 1))
        assert rows_of(tmp_path / "data", "train")[0] == (word, "yes")
