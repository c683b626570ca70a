"""Names on the Hugging Face Hub."""

import re
from pathlib import Path


def is_hub_name(name: str | Path) -> bool:
    """Tell owner/name from a path."""
    return isinstance(name, str) and bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not Path(name).parent.exists()
