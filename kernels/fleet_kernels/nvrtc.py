"""Compiles our CUDA sources at run time. They include no headers, so a node needs no toolkit."""

import functools
import io
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources

from cuda.core import Program, ProgramOptions
from cuda.pathfinder import DynamicLibNotFoundError

from fleet_kernels.variants import CannotRun

PTX_TYPES = {"fp16": '"f16"', "bf16": '"bf16"'}


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    log: str  # the assembler's count of registers and spills


def text_of(filename: str) -> str:
    return resources.files("fleet_kernels").joinpath(filename).read_text(encoding="utf-8")


def defines(macros: Mapping[str, object]) -> str:
    return "".join(f"#define {name} {int(v) if isinstance(v, bool) else v}\n" for name, v in macros.items())


@functools.cache
def build(source: str, arch: str) -> Binary:
    log = io.StringIO()
    try:
        # A build from the driver's cache would come without its log.
        options = ProgramOptions(arch=arch, std="c++17", ptxas_options=["-v"], no_cache=True)
        code = Program(source, "c++", options).compile("cubin", logs=log).code
    except DynamicLibNotFoundError as error:
        raise CannotRun("NVRTC is missing on this host: install cuda-core[cu13] there") from error
    except Exception as error:  # cuda.core does not export its error's class
        if "NVRTC_ERROR_INVALID_OPTION" in str(error):
            raise CannotRun(f"this host's NVRTC does not know {arch}: update it") from error
        raise
    return Binary(bytes(code), log.getvalue())
