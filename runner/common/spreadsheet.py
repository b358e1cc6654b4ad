"""Values for CSV files that people open in a spreadsheet."""

import json
import math
import re
from typing import Any

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def cell(value: Any) -> Any:
    """Numbers keep every digit. Text that would be taken for a formula gets a leading quote."""
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return ""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    text = value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)
    text = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
