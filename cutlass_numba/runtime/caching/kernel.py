"""Compiled kernels, through the memory and disk caches."""

import dataclasses
import functools
import hashlib
import json
import os
import re
import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass_numba.compiler import Cubin, assemble, compile_ptx, toolchain_versions
from cutlass_numba.compiler.kernel import used_numba_extension
from cutlass_numba.compiler.needs import Needs
from cutlass_numba.compiler.writes import written_parameters
from cutlass_numba.runtime.caching import disk_cache, sources
from cutlass_numba.runtime.caching.fingerprint import Fingerprint, fingerprint
from cutlass_numba.runtime.caching.memo import Basis, Memo, forget
from cutlass_numba.runtime.settings import is_profiling
from cutlass_numba.target import Target, target_named

_MAX_IN_MEMORY = 2048
# Numba's settings, less those that change no kernel and that pools of workers and containers set for themselves.
_NUMBA_SETTING = re.compile(r"NUMBA_(?!NUM_THREADS|THREADING_LAYER|CACHE_DIR)")
_compiles: list[None] = []  # appending is atomic, where `+= 1` is not


def compile_count() -> int:
    """How many kernels this process has compiled to PTX. A cache hit does not count."""
    return len(_compiles)


@dataclass(frozen=True)
class Resources:
    """What a kernel takes of an SM. `shared_bytes` counts static shared memory alone."""

    registers: int
    shared_bytes: int
    spill_bytes: int
    stack_bytes: int


class Recipe(NamedTuple):
    """The arguments of `compile_ptx`."""

    function: Any
    arguments: tuple[Any, ...]
    target: Target
    name: str | None
    max_threads: int | None
    min_blocks: int | None
    lineinfo: bool
    debug: bool = False


class _Code:
    """What has been made so far under one key."""

    def __init__(self, key: str, identity: Fingerprint) -> None:
        self.key = key
        self.identity = identity  # keeps alive the objects that the key names by address
        self.on_disk = identity.portable and sources.digest() is not None
        self.ptx = ""
        self.written: frozenset[int] | None = None
        self.cubins: dict[str, Cubin] = {}
        self.lock = threading.Lock()

    def load(self, part: str) -> bytes | None:
        return disk_cache.load(f"{self.key} {part}") if self.on_disk else None

    def store(self, part: str, contents: bytes) -> None:
        if self.on_disk and sources.are_unchanged():
            disk_cache.store(f"{self.key} {part}", contents)


_codes: Memo[str, _Code] = Memo(_MAX_IN_MEMORY, Basis.KERNELS)


def _renew_locks() -> None:
    """A lock that another thread held at a fork would never be released in the child."""
    for code in _codes.values():
        code.lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)


@dataclass(frozen=True, eq=False, repr=False)
class Kernel:
    """A function compiled to PTX for one generation. `build` makes it."""

    recipe: Recipe
    _identity: Fingerprint
    _code: _Code

    def __repr__(self) -> str:
        return f"Kernel({self.name}, {self.target.name})"

    @property
    def ptx(self) -> str:
        return self._code.ptx

    @functools.cached_property
    def needs(self) -> Needs:
        """What its device code asked of the launch."""
        return Needs.in_ptx(self.ptx)

    @functools.cached_property
    def key(self) -> str:
        """Equal only for kernels that have the same code, which the cache's own key cannot promise."""
        return hashlib.sha256(self.ptx.encode()).hexdigest()

    @property
    def target(self) -> Target:
        return self.recipe.target

    @property
    def name(self) -> str:
        """The name of its entry point."""
        return re.findall(r"\.entry\s+([\w$]+)", self.ptx)[0]

    @property
    def written_parameters(self) -> frozenset[int]:
        """The places of the PTX parameters through which it may write to memory."""
        if self._code.written is None:
            self._code.written = written_parameters(self.ptx)
        return self._code.written

    def is_current(self) -> bool:
        """Whether the globals and closures that were compiled in still have those values. Quick, as a rule."""
        return self._identity.surely_holds() or _identify(self.recipe).digest == self._identity.digest

    def with_lineinfo(self) -> "Kernel":
        """The same instructions, each marked with its line of Python."""
        return self if self.recipe.lineinfo else _build(self.recipe._replace(lineinfo=True))

    def cubin(self, target: Target | str | None = None) -> Cubin:
        """Machine code for `target`, by default the generation that the PTX is for."""
        target, code = target_named(target or self.target), self._code
        with code.lock:
            if target.name not in code.cubins:
                if stored := code.load(target.name):
                    figures, _, machine_code = stored.partition(b"\n")
                    cubin = Cubin(machine_code, **json.loads(figures))
                else:
                    cubin = assemble(code.ptx, target)
                    fields = {name: value for name, value in dataclasses.asdict(cubin).items() if name != "code"}
                    code.store(target.name, json.dumps(fields).encode() + b"\n" + cubin.code)
                code.cubins[target.name] = cubin
            return code.cubins[target.name]

    def resources(self, target: Target | str | None = None) -> Resources:
        cubin = self.cubin(target)
        return Resources(cubin.registers, cubin.shared_bytes, cubin.spill_bytes, cubin.stack_bytes)


def _identify(recipe: Recipe) -> Fingerprint:
    return fingerprint(tuple(recipe), lines=recipe.lineinfo)


def _key(recipe: Recipe, identity: Fingerprint) -> str:
    numba_settings = {name: os.environ[name] for name in sorted(os.environ) if _NUMBA_SETTING.match(name)}
    # Line information holds the paths of the library's files too.
    library = sources.digest(), sources.ROOT if recipe.lineinfo else ""
    return json.dumps([identity.digest, library, toolchain_versions(), numba_settings])


def _build(recipe: Recipe) -> Kernel:
    identity = _identify(recipe)
    key = _key(recipe, identity)
    code = _codes.get(key) or _codes.keep(key, _Code(key, identity))
    kernel = Kernel(recipe, identity, code)
    with code.lock:
        if not code.ptx:
            if stored := code.load("ptx"):
                code.ptx = stored.decode()
            else:
                code.ptx = compile_ptx(**recipe._asdict())
                _compiles.append(None)
                if used_numba_extension():  # Numba finds those in registries and caches, where no walk can follow
                    code.on_disk = False
                if not kernel.is_current():  # something changed while it compiled, so the key may not describe it
                    code.on_disk = False
                    _codes.pop(key, None)
                code.store("ptx", code.ptx.encode())
    return kernel


def build(
    function: Any,
    arguments: tuple[Any, ...],
    target: Target | str,
    *,
    name: str | None = None,
    max_threads: int | None = None,
    min_blocks: int | None = None,
    lineinfo: bool = False,
    debug: bool = False,
) -> Kernel:
    """`compile_ptx`, unless this process or an earlier one has compiled the same thing.

    Finding that out walks `function` and `arguments`, so keep the kernel instead of building it for each launch.
    """
    lineinfo = lineinfo or debug or is_profiling()  # a profile needs them, and would otherwise compile twice
    return _build(
        Recipe(function, tuple(arguments), target_named(target), name, max_threads, min_blocks, lineinfo, debug)
    )


class Template:
    """A whole kernel of the library's, which never changes. So the form of its arguments is enough to find its code."""

    def __init__(self, component: Any, name: str, target: Target, min_blocks: int | None = None) -> None:
        self.component, self.name, self.target, self.min_blocks = component, name, target, min_blocks
        self.threads: int = component.threads
        self.shared_bytes: int = component.shared_bytes
        self._kernels: Memo[tuple, Kernel] = Memo(256, Basis.KERNELS)

    def kernel(self, arguments: tuple[Any, ...]) -> Kernel:
        key = arguments, is_profiling()  # a parameter's value takes no part in its equality
        if (kernel := self._kernels.get(key)) is None:
            bounds: dict[str, Any] = {"max_threads": self.threads, "min_blocks": self.min_blocks}
            kernel = self._kernels.keep(key, build(self.component, arguments, self.target, name=self.name, **bounds))
        return kernel


def clear_cache(*, disk: bool = True) -> None:
    """Forgets compiled kernels. Plans and `jit` kernels keep those that they hold."""
    forget(Basis.KERNELS)
    if disk:
        disk_cache.clear()
