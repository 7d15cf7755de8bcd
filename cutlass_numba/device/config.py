"""The user's choice of hierarchy."""

from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any

from cutlass_numba.errors import ConfigError

Shape = tuple[int, int, int]

OP_CLASSES: list[str] = []  # each family adds its own
SPLIT_K_MODES = ("serial", "parallel", "stream_k")


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1


@dataclass(frozen=True, kw_only=True)
class GemmConfig:
    """How a GEMM is divided among blocks, warps and instructions. Shapes are (m, n, k).

    Every field is optional. One that is given is honoured or refused, and the rest are derived.

    Attributes:
        op_class: `"simt"`, `"wmma"`, `"tensorop"` (`mma.sync`) or `"wgmma"`.
        threadblock: The tile of one block.
        warp: The tile of one warp, or with `wgmma` of one warpgroup. A K below the block's is sliced-K.
            A warpgroup with a large tile all to itself takes turns with a second, where TMA feeds them (ping-pong).
        instruction: The shape of one multiply instruction.
        stages: How many tiles of K the block keeps in shared memory.
        cluster: How many blocks work together along each axis; (m, n) stands for (m, n, 1). Along M and N they
            share their loads. Along K they divide it, and add up through each other's shared memory.
        swizzle: How many rows of tiles are launched together before the next column.
        split_k: Into how many slices K is cut that meet in global memory.
        split_k_mode: How they meet. `"parallel"` adds them in a second launch, and `"serial"` in the same one.
            `"stream_k"` cuts tiles wherever that gives every multiprocessor the same work, and takes no `split_k`.
        swap_operands: Whether the kernel computes the transposed product, so that M and N change places in the
            shapes above. That suits a column-major result, and a small M on `wgmma`.
    """

    op_class: str | None = None
    threadblock: Shape | None = None
    warp: Shape | None = None
    instruction: Shape | None = None
    stages: int | None = None
    cluster: Shape | None = None
    swizzle: int | None = None
    split_k: int | None = None
    split_k_mode: str | None = None
    swap_operands: bool | None = None

    def __post_init__(self) -> None:
        for name, allowed in (
            ("op_class", OP_CLASSES),
            ("split_k_mode", SPLIT_K_MODES),
            ("swap_operands", (False, True)),
        ):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, str | bool) and value in allowed):
                raise ConfigError(f"{name}={value!r} must be one of {', '.join(map(repr, allowed))}")
        for name in ("threadblock", "warp", "instruction", "cluster"):
            if (value := getattr(self, name)) is not None:
                shape = tuple(value) if hasattr(value, "__iter__") else ()
                shape = (*shape, 1) if name == "cluster" and len(shape) == 2 else shape
                if len(shape) != 3 or not all(map(_is_count, shape)):
                    raise ConfigError(f"{name}={value!r} must be three positive integers, (m, n, k)")
                object.__setattr__(self, name, tuple(map(int, shape)))
        for name in ("stages", "swizzle", "split_k"):
            if (value := getattr(self, name)) is not None:
                if not _is_count(value):
                    raise ConfigError(f"{name}={value!r} must be a positive integer")
                object.__setattr__(self, name, int(value))
        if self.split_k_mode == "stream_k" and self.split_k not in (None, 1):
            raise ConfigError(
                f"split_k={self.split_k} has no meaning for 'stream_k', which makes its own cuts; drop it"
            )

    def __repr__(self) -> str:
        given = ((field.name, getattr(self, field.name)) for field in fields(self))
        return f"GemmConfig({', '.join(f'{name}={value!r}' for name, value in given if value is not None)})"


def given_config(config: Any) -> GemmConfig:
    """What a user passed as `config`."""
    if config is not None and not isinstance(config, GemmConfig):
        raise ConfigError(f"config={config!r} must be a cn.GemmConfig")
    return config or GemmConfig()
