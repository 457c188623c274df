"""A side saved to a file: a zip of `manifest.json` and of arrays' raw bytes. Nothing in it runs."""

from __future__ import annotations

import dataclasses
import json
import os
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fuser.arguments import TensorInfo
from fuser.tools.common.arrays import span_bytes
from fuser.tools.diffbench.records import WORKLOADS, Entry, MisuseError, Record, expect
from fuser.tools.diffbench.values import Store, Value, argument_of

FORMAT = 1
_MANIFEST = "manifest.json"
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, KeyError, TypeError, RuntimeError)


@dataclass(frozen=True)
class Snapshot:
    label: str
    version: str
    machine: str
    target: str
    size: str
    threads: int
    entries: dict[Entry, list[Record]]

    def arrays(self) -> Iterator[Value]:
        for entry, records in self.entries.items():
            for record in records:
                # Our workloads make the same inputs again, and their hashes prove it.
                inputs = [] if entry.kind == WORKLOADS else record.inputs
                yield from (v for v in (*inputs, *(record.outputs or ())) if "sha256" in v)


def save(snapshot: Snapshot, path: Path, store: Store) -> None:
    entries = [
        {**entry._asdict(), "fusions": [dataclasses.asdict(record) for record in records]}
        for entry, records in snapshot.entries.items()
    ]
    manifest = {"format": FORMAT, **vars(snapshot), "entries": entries}
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with zipfile.ZipFile(partial, "w") as archive:
            archive.writestr(_MANIFEST, json.dumps(manifest, indent=1), zipfile.ZIP_DEFLATED)
            for digest in dict.fromkeys(value["sha256"] for value in snapshot.arrays()):
                archive.write(store.folder / digest, f"arrays/{digest}")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load(path: Path, store: Store) -> Snapshot:
    """Read it, and put its arrays into the store."""
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = json.loads(archive.read(_MANIFEST))
            if expect(manifest["format"], int) != FORMAT:
                raise MisuseError(
                    f"{path} is a snapshot in format {manifest['format']}, and this version of "
                    f"fuser reads format {FORMAT}. Upgrade fuser, or save the snapshot again."
                )
            snapshot = _parse(manifest)
            for value in snapshot.arrays():
                member, info = archive.getinfo(f"arrays/{value['sha256']}"), argument_of(value)
                is_whole = isinstance(info, TensorInfo) and member.file_size == span_bytes(info)
                if not is_whole or store.add(archive.read(member)) != value["sha256"]:
                    raise ValueError("an array is not what the manifest says")
    except MisuseError:
        raise
    except (*_DAMAGE, OSError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise MisuseError(f"{path} is damaged, or is not a snapshot: {cause}.") from error
    return snapshot


def _parse(manifest: dict[str, Any]) -> Snapshot:
    entries = {}
    for data in manifest["entries"]:
        entry = Entry(data["kind"], tuple(expect(item, str) for item in data["items"]))
        records = [Record.from_json(record) for record in data["fusions"]]
        outputs = (value for record in records for value in record.outputs or ())
        is_known = entry.kind in (WORKLOADS, "script", "pytest") and entry.items
        if not is_known or any("number" in value for value in outputs):
            raise ValueError("an entry of its suite is not valid")
        entries[entry] = records
    texts = (
        expect(manifest[key], str) for key in ("label", "version", "machine", "target", "size")
    )
    label, version, machine, target, size = texts
    threads = expect(manifest["threads"], int)
    if target not in ("c", "cuda") or size not in ("S", "M", "L") or threads < 1:
        raise ValueError("its settings are not valid")
    return Snapshot(label, version, machine, target, size, threads, entries)
