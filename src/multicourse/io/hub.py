"""Data sets on the hub, and local folders in its layout or from `save_to_disk`. Imports nothing heavy."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote

import xxhash

from multicourse.errors import InputError, MulticourseError, first_line
from multicourse.io.atomic import write_text
from multicourse.io.records import Record, column_names, typed_records

DATA_SET_CARD = re.compile(rb"---\s+(?:(?!---).*\n)*?(?:configs|dataset_info):")
HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@\S+)?")
FILE_ENDING = re.compile(r"\.(txt|md|raw|jsonl?|ndjson|[ct]sv|xlsx|parquet|arrow|gz|bz2|xz|zstd?)$", re.I)
HUB_SHARD = re.compile(r"(train|validation|test)-\d{5}-of-\d{5}")
ROWS_AT_ONCE = 128


def could_be_on_hub(name: str) -> bool:
    match = HUB_NAME.fullmatch(name)
    return match is not None and not FILE_ENDING.search(name) and not Path(match[1]).parent.exists()


def has_hub_layout(folder: Path) -> bool:
    """Such a folder holds several splits or versions of its data, which `datasets` tells apart."""
    card = folder / "README.md"
    return (
        _is_saved(folder)
        or any(HUB_SHARD.match(path.name) for pattern in ("*-of-*", "data/*-of-*") for path in folder.glob(pattern))
        or (card.is_file() and bool(DATA_SET_CARD.match(card.read_bytes())))
    )


class HubDataSet:
    """One configuration of a data set, given as a folder or as owner/name[@revision] to the named option."""

    def __init__(self, location: str, config: str | None, option: str) -> None:
        self.location, self._config, self._option = location, config, option
        self.is_local = Path(location).is_dir()
        self._name, _, self._revision = (location, "", "") if self.is_local else location.partition("@")

    @cached_property
    def version(self) -> str | None:
        """The commit, or for a folder a digest that changes with its files.

        Without a connection it is the commit that was last seen, and None if there was none.
        """
        if self.is_local:
            statuses = [(str(path), path.stat()) for path in sorted(Path(self._name).rglob("*")) if path.is_file()]
            stamps = [(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for path, status in statuses]
            return xxhash.xxh3_64_hexdigest(repr(stamps).encode())

        import datasets
        from huggingface_hub import HfApi

        last_seen = self._cache() / f"{quote(self._revision or 'main', safe='')}.commit"
        try:
            commit = HfApi(datasets.config.HF_ENDPOINT).dataset_info(self._name, revision=self._revision or None).sha
        except Exception:  # loading will explain it, unless the cache has the data
            return last_seen.read_text(encoding="utf-8") if last_seen.is_file() else None
        with suppress(OSError):
            last_seen.parent.mkdir(parents=True, exist_ok=True)
            write_text(last_seen, str(commit))
        return commit

    @property
    def pinned(self) -> str:
        """A location that means the same data whatever is pushed to the hub later."""
        return self.location if self.is_local or not self.version else f"{self._name}@{self.version}"

    def splits(self) -> list[str]:
        """The names of the splits. A saved data set that has none counts as train."""
        with self._explaining():
            if _is_saved(Path(self._name)):
                return list(self._saved())
            try:
                builder = self._builder(None)
            except ConnectionError:
                if fetched := sorted(path.name for path in self._splits_cache().glob("*")):
                    return fetched
                raise
            return list(map(str, builder.config.data_files or builder.info.splits))

    def load(self, split: str, *, streaming: bool = False) -> Any:
        """A Dataset, or when streaming an IterableDataset. No other split is fetched."""
        with self._explaining():
            if _is_saved(Path(self._name)):
                return self._saved()[split]
            # The library prepares all splits together, so each gets a builder and a cache folder of its own.
            builder = self._builder(self._splits_cache() / split if self.version else None)
            if (files := builder.config.data_files) and self.version:
                builder.config.data_files = type(files)({name: files[name] for name in files if str(name) == split})
                builder.info.size_in_bytes = None  # or the disk would need room for all splits
            if streaming:
                return builder.as_streaming_dataset(split)
            builder.download_and_prepare(verification_mode="no_checks")
            return builder.as_dataset(split)

    def _builder(self, cache: Path | None) -> Any:
        import datasets

        revision = None if self.is_local else self.version or self._revision or None
        return datasets.load_dataset_builder(
            self._name, self._config, revision=revision, cache_dir=str(cache) if cache else None
        )

    def _saved(self) -> dict[str, Any]:
        import datasets

        saved = datasets.load_from_disk(self._name)
        return saved if isinstance(saved, dict) else {"train": saved}

    def _cache(self) -> Path:
        import datasets

        name = Path(self._name).name if self.is_local else self._name.replace("/", "--")
        return Path(datasets.config.HF_DATASETS_CACHE) / "by_split" / name

    def _splits_cache(self) -> Path:
        return self._cache() / f"{self.version}-{quote(self._config or '', safe='')}"

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # datasets raises many kinds, its own and those of its HTTP and Arrow libraries
            given, reason = f"{self._option} {self.location}", first_line(error.__cause__ or error)
            if isinstance(error, ValueError) and "config" in str(error).lower():
                reason = " ".join(str(error).partition("Example of usage")[0].split())[:400]
                raise InputError(f"{self.location}: {reason} Choose one with {given}:CONFIG.") from error
            if self.is_local:
                raise InputError(f"Cannot load the data set in {self.location}: {reason}") from error
            if "scripts are no longer supported" in reason:
                raise InputError(
                    f"{self.location} is made by a script, and none is ever run. If the hub has converted it, pass "
                    f"{self._option} {self._name}@refs/convert/parquet."
                ) from error
            raise InputError(
                f"{given}: no such file or folder, and loading it from the hub failed: {reason}"
            ) from error


def data_set_records(rows: Any, origin: str, columns: Sequence[str] = (), *, rows_before: int = 0) -> Iterator[Record]:
    """The wanted columns of what `HubDataSet.load` gave, or all of them, with class numbers spelled out."""
    is_stream = not hasattr(rows, "__len__")
    features = rows.features.to_dict() if rows.features else {}
    if columns and not is_stream:
        rows = rows.select_columns(list(column_names(columns, rows.column_names, origin).values()))
    # A stream goes row by row, so that its `state_dict` is always that of the last record.
    dicts, number = rows if is_stream else _in_batches(rows), rows_before
    try:
        for record in typed_records(dicts, columns, features, origin, rows_before + 1):
            number = record.line
            yield record
    except InputError:
        raise
    except Exception as error:
        message = f"Cannot read {origin} after row {number}: {first_line(error)}"
        # A broken connection is not bad input, and so the work done is kept.
        raise (MulticourseError(f"{message} Run again.") if is_stream else InputError(message)) from error


def _in_batches(rows: Any) -> Iterator[dict[str, Any]]:
    for batch in rows.iter(ROWS_AT_ONCE):
        yield from (dict(zip(batch, cells, strict=True)) for cells in zip(*batch.values(), strict=True))


def _is_saved(folder: Path) -> bool:
    layouts = (["dataset_dict.json"], ["dataset_info.json", "state.json"])
    return any(all((folder / name).is_file() for name in names) for names in layouts)
