"""One checkpoint: torch's distributed checkpoint of flat tensors, and an index with checksums."""

from __future__ import annotations

import io
import json
import os
import pickle
import zlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp

from instep._state.packing import Packed
from instep._tensors import to_bytes

FORMAT = 2
_INDEX = "index.json"
_BLOCK = 1 << 22


class DamagedError(Exception):
    """The files are not as they were written."""


class NewerFormatError(Exception):
    """A later instep wrote them."""


class Index(NamedTuple):
    format: int
    tensors: dict[str, tuple[str, int, int]]  # each one's file, offset and length
    checksums: dict[str, int]
    non_finite: list[str]  # keys


def write(folder: Path, packed: Packed, non_finite: Sequence[str]) -> None:
    """When it returns, the folder's content is on the disk."""
    # The steps of dcp.save, which would warn of a single process and wrap each error.
    api: Any = dcp
    planner = api.DefaultSavePlanner(flatten_state_dict=False)
    writer = api.FileSystemWriter(folder, per_thread_copy_ahead=0)
    planner.set_up_planner(packed, is_coordinator=True)
    writer.set_up_storage_writer(True)
    plans, metadata = planner.create_global_plan(
        [writer.prepare_local_plan(planner.create_local_plan())]
    )
    (plan,) = writer.prepare_global_plan(plans)
    results = writer.write_data(planner.finish_plan(plan), planner).wait()
    writer.finish(metadata, [results])

    tensors = {result.index.fqn: _place(result.storage_data) for result in results}
    checksums = {path.name: _checksum(path) for path in folder.iterdir()}
    body = json.dumps(Index(FORMAT, tensors, checksums, list(non_finite))._asdict())
    with open(folder / _INDEX, "w") as file:
        file.write(_with_checksum(body))
        file.flush()
        os.fsync(file.fileno())
    sync(folder)


def sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _place(info: Any) -> tuple[str, int, int]:
    return info.relative_path, info.offset, info.length


def _with_checksum(body: str) -> str:
    return f'{{"checksum": {zlib.crc32(body.encode())}, "index": {body}}}'


def _checksum(path: Path) -> int:
    value, block = 0, memoryview(bytearray(_BLOCK))
    with open(path, "rb", buffering=0) as file:
        while length := file.readinto(block):
            value = zlib.crc32(block[:length], value)
    return value


def read_index(folder: Path) -> Index:
    """It reads none of the tensors."""
    try:
        if not (folder / _INDEX).exists():
            return _index_of_format_1(folder)
        text = (folder / _INDEX).read_bytes().decode()
        fields = json.loads(text)["index"]
        if text != _with_checksum(json.dumps(fields)):
            raise ValueError("its checksum is wrong")
    except PermissionError:
        raise
    except Exception as error:
        raise DamagedError(f"its index cannot be read ({error})") from error
    if fields["format"] > FORMAT:
        raise NewerFormatError(f"its format is {fields['format']}, and this instep reads {FORMAT}.")
    return Index(**fields)


def verify(folder: Path) -> Index:
    index = read_index(folder)
    for name, checksum in index.checksums.items():
        if not (folder / name).is_file():
            raise DamagedError(f"{name} is missing")
        if _checksum(folder / name) != checksum:
            raise DamagedError(f"the checksum of {name} is wrong")
    return index


def read(folder: Path, index: Index, keys: Collection[str] | None = None) -> Packed:
    packed = {}
    for key in index.tensors if keys is None else keys:
        try:
            name, offset, length = index.tensors[key]
            with open(folder / Path(name).name, "rb") as file:
                file.seek(offset)
                packed[key] = torch.load(io.BytesIO(file.read(length)), "cpu", weights_only=True)
        except (PermissionError, MemoryError):
            raise
        except Exception as error:
            raise DamagedError(f"{key} cannot be read ({error})") from error
    return packed


def about(packed: Packed) -> dict[str, Any]:
    """The position, and all else that is no object's state."""
    found: dict[str, Any] = json.loads(to_bytes(packed["run"]))
    return found


def read_sound(folder: Path) -> tuple[Packed, list[str]]:
    """With the keys of the tensors that training has made non-finite."""
    packed = read(folder, index := verify(folder))
    if index.format == FORMAT:
        return packed, index.non_finite
    floats = (k for k, t in packed.items() if k.startswith("model.") and t.is_floating_point())
    return packed, [key for key in floats if packed[key].isnan().any()]


class _Inert:
    """Stands for any class that torch's own index names, and keeps the attributes."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        vars(self).update(state if isinstance(state, dict) else {})


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return type(name, (_Inert,), {})


def _index_of_format_1(folder: Path) -> Index:
    places = _InertUnpickler(io.BytesIO((folder / ".metadata").read_bytes())).load().storage_data
    index = Index(1, {item.fqn: _place(info) for item, info in places.items()}, {}, [])
    if about(read(folder, index, ["run"]))["format"] != 1:
        raise ValueError(f"{_INDEX} is missing")
    return index
