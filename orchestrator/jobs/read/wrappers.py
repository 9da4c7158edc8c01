"""Takes a log's lines out of what a container's runtime or a collector of logs has stored them in."""

import json
import re

_WRAPPED = re.compile(
    r"""^(?:
        \{(?:.*?,)??\s*"(?:log|MESSAGE)":\s*"                # Docker and Fluent Bit; journalctl -o json
        (?P<json>(?:[^"\\\n]|\\["\\/bfnrt]|\\u[\da-fA-F]{4})*+).*  # a long line has been cut, and lacks its end
      | \d{4}-\d\d-\d\dT\S+\ std(?:out|err)\ [FP]\ (?P<cri>.*)  # containerd and CRI-O
    )""",
    re.MULTILINE | re.VERBOSE,
)
_MARKS = ('"log":', '"MESSAGE":', " stdout F ", " stderr F ")  # most blocks have none


def unwrapped(lines: str) -> str:
    return _WRAPPED.sub(_as_printed, lines) if any(mark in lines for mark in _MARKS) else lines


def _as_printed(line: re.Match[str]) -> str:
    if line["json"] is None:
        return line["cri"]
    text: str = json.loads(f'"{line["json"]}"', strict=False)
    return text.encode(errors="replace").decode().rstrip("\r\n").replace("\r", "\n")  # half a surrogate pair is no text
