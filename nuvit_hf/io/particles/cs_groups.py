"""The `.csg` file by which cryoSPARC's Import Result Group takes in a `.cs` file."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

import yaml

from nuvit_hf.io.particles.cs_records import read_records

_TYPES = {r"alignments_class_\d+": "alignments3D", r"components_mode_\d+": "components"}


def write_group(out: Path, tables: Mapping[str, Path], count: int) -> None:
    """List the slots of `.cs` tables of `count` particles, which will lie beside it under these names.

    A slot that several tables hold is taken from the first.
    """
    results: dict[str, dict[str, object]] = {}
    for name, path in tables.items():
        for slot in (field.partition("/")[0] for field in read_records(path).dtype.names or () if "/" in field):
            kind = next((kind for pattern, kind in _TYPES.items() if re.fullmatch(pattern, slot)), slot)
            results.setdefault(slot, {"metafile": f">{name}", "num_items": count, "type": f"particle.{kind}"})
    group = {"description": "A subset from nuvit select", "name": "particles", "title": "Particles", "type": "particle"}
    record = {"created": datetime.now(UTC), "group": group, "results": results, "version": "v4.0.0"}
    out.write_text(yaml.safe_dump(record), encoding="utf-8")
