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
from fuser.tools.diffbench.records import EVERY_OTHER, WORKLOADS, Entry, MisuseError, Record, expect
from fuser.tools.diffbench.resampling import KINDS
from fuser.tools.diffbench.values import Value, ValueFolder, argument_of

FORMAT = 2
_MANIFEST = "manifest.json"
_VALUES = (None, *KINDS)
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
                for trial in record.trials:
                    given = [] if trial.values else trial.inputs
                    values = (v.get("sample", v) for v in (*given, *(trial.outputs or ())))
                    yield from (value for value in values if "sha256" in value)


def save(snapshot: Snapshot, path: Path, store: ValueFolder) -> None:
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


def load(path: Path, store: ValueFolder) -> Snapshot:
    """Read it, and put its arrays into the store."""
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = json.loads(archive.read(_MANIFEST))
            if expect(manifest["format"], int) not in range(1, FORMAT + 1):
                raise MisuseError(
                    f"{path} is a snapshot in format {manifest['format']}, and this version of "
                    f"fuser reads up to {FORMAT}. Upgrade fuser, or save the snapshot again."
                )
            snapshot = _parse(_migrated(manifest))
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


def _migrated(manifest: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has each fusion's largest call alone."""
    if manifest["format"] == 1:
        for entry in manifest["entries"]:
            for fusion in entry["fusions"]:
                fusion |= {"trials": [], "unreached": [EVERY_OTHER]}
    return manifest


def _parse(manifest: dict[str, Any]) -> Snapshot:
    entries = {}
    for data in manifest["entries"]:
        entry = Entry(data["kind"], tuple(expect(item, str) for item in data["items"]))
        records = [Record.from_json(record) for record in data["fusions"]]
        trials = [trial for record in records for trial in record.trials]
        outputs = [value for record in records for value in record.outputs or ()]
        outputs += [value for trial in trials for value in trial.outputs or ()]
        if any((t.outputs is None) == (t.error is None) or t.values not in _VALUES for t in trials):
            raise ValueError("one of its calls is not valid")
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
