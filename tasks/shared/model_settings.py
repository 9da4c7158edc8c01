"""How a language model and a batch are named in settings, and the sizes that FLOPs and memory follow from."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from tasks.settings import Dimension


@dataclass(frozen=True, kw_only=True)
class ModelSizes:
    parameters: int
    matrix_weights: float  # that one token is multiplied with
    head_weights: int  # those of them that give the logits
    attention_width: int  # heads × head size, summed over the layers
    activations: float  # per token: the outputs of all matrix products but the logits
    vocabulary: int
    positions: int


def _as_pair(given: Any) -> Any:
    pair = re.split(r"\s*[xX×*]\s*", given.strip()) if isinstance(given, str) else given
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise ValueError("a shape is a batch size and a sequence length, as in 8x128")
    return pair


def _hub_id_or_folder(given: str) -> str:
    """An absolute path is left to each node, since the folder need not exist where the plan is made."""
    path = Path(given).expanduser() if given.startswith("~/") else Path(given)
    if path.is_absolute():
        return str(path)
    if (path / "config.json").is_file():
        return str(path.resolve())
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", given):
        raise ValueError(
            f"{given!r} is neither a hub id, such as openai-community/gpt2, nor a folder with a config.json"
        )
    return given


BatchShape = Annotated[tuple[Dimension, Dimension], BeforeValidator(_as_pair)]  # sequences, and the tokens of each
ModelName = Annotated[str, AfterValidator(_hub_id_or_folder)]
