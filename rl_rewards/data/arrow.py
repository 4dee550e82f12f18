"""Streaming the records of Parquet files, Arrow files and the folders that `datasets` saves."""

import io
import json
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from rl_rewards.data.cells import check_names_are_unique
from rl_rewards.errors import UsageError, require

PARQUET_MAGIC = b"PAR1"
_ARROW_FILE_MAGIC = b"ARROW1"
ARROW_MAGICS = (_ARROW_FILE_MAGIC, b"\xff\xff\xff\xff")  # The second starts a stream, as `datasets` writes.

_BATCH_ROWS = 32  # This is small, because each row may hold a long reply or pictures.

Record = dict[str, Any]


def file_records(file: io.BufferedReader, name: str, references: Collection[str]) -> Iterator[Record]:
    """Yield the records of a Parquet or Arrow file. `references` names their columns, in lower case."""
    arrow = require("pyarrow", "parquet")
    magic = file.peek(8)
    kind = "Parquet" if magic.startswith(PARQUET_MAGIC) else "Arrow"
    try:
        source = file if file.seekable() else io.BytesIO(file.read())
        if kind == "Parquet":
            parquet = require("pyarrow.parquet", "parquet")
            table = parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
            check_names_are_unique(table.schema_arrow.names, name)
            batches = table.iter_batches(_BATCH_ROWS, use_threads=False)
        elif magic.startswith(_ARROW_FILE_MAGIC):
            reader = arrow.ipc.open_file(source)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = arrow.ipc.open_stream(source)
        yield from _records(batches, name, references, arrow)
    except (arrow.ArrowException, OSError, OverflowError) as error:  # A date can be too late for Python.
        raise UsageError(f"{name} is not readable as {kind}: {error}") from None


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file()


def saved_records(folder: Path, references: Collection[str]) -> Iterator[Record]:
    """Yield the records of a folder from `save_to_disk`."""
    datasets = require("datasets", "datasets")
    arrow = require("pyarrow", "datasets")
    try:
        dataset = datasets.load_from_disk(str(folder.resolve()))
    except (arrow.ArrowException, OSError, KeyError, ValueError) as error:
        raise UsageError(f"{folder} is not readable as a saved data set: {error}") from None
    if isinstance(dataset, datasets.DatasetDict):
        if len(dataset) != 1:
            choices = ", ".join(str(folder / split) for split in dataset)
            raise UsageError(f"{folder} holds several splits. Name one: {choices}")
        (dataset,) = dataset.values()
    tables = dataset.with_format("arrow").iter(_BATCH_ROWS)
    yield from _records((batch for t in tables for batch in t.to_batches()), str(folder), references, arrow)


def _records(
    batches: Iterable[Any], name: str, references: Collection[str], arrow: ModuleType
) -> Iterator[Record]:
    for batch in batches:
        columns = batch.schema.names
        check_names_are_unique(columns, name)
        arrays = [
            _widen_float32(array, arrow) if column.strip().lower() in references else array
            for column, array in zip(columns, batch.columns, strict=True)
        ]
        json_fields = [field for field in batch.schema if "arrow.json" in str(field.type)]
        widened = arrow.RecordBatch.from_arrays(arrays, names=columns)
        for start in range(0, len(widened), _BATCH_ROWS):
            for record in widened.slice(start, _BATCH_ROWS).to_pylist():
                for field in json_fields:
                    record[field.name] = _decode_json(record[field.name], field.type, name)
                yield record


def _decode_json(value: Any, data_type: Any, name: str) -> Any:
    """Decode what has Arrow's type for JSON. `datasets` uses it for messages whose keys differ."""
    if getattr(data_type, "extension_name", None) == "arrow.json" and value is not None:
        try:
            return json.loads(value)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{name} has a cell of the type JSON that is not valid: {error}") from None
    if isinstance(value, dict):
        return {field.name: _decode_json(value[field.name], field.type, name) for field in data_type}
    if isinstance(value, list) and hasattr(data_type, "value_type"):
        return [_decode_json(entry, data_type.value_type, name) for entry in value]
    return value


def _widen_float32(values: Any, arrow: ModuleType) -> Any:
    """Convert an array's 32-bit floats by way of text. Directly, 0.1 would become 0.10000000149011612."""

    def replace_float32(data_type: Any, replacement: Any) -> Any:
        if arrow.types.is_float32(data_type):
            return replacement
        if arrow.types.is_list(data_type) or arrow.types.is_large_list(data_type):
            make_list = arrow.list_ if arrow.types.is_list(data_type) else arrow.large_list
            return make_list(replace_float32(data_type.value_type, replacement))
        if arrow.types.is_struct(data_type):
            return arrow.struct(
                [field.with_type(replace_float32(field.type, replacement)) for field in data_type]
            )
        return data_type

    text_type = replace_float32(values.type, arrow.string())
    if text_type == values.type:
        return values
    return values.cast(text_type).cast(replace_float32(values.type, arrow.float64()))
