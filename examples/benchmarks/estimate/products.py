"""Matrix products: the lessons' kernels and the library's plans. The estimate is never fitted on them."""

import ast
import functools
import runpy
from pathlib import Path

import numpy as np
from case import Case, Given, Operand

import cutlass_numba as cn

COURSE = Path(__file__).resolve().parents[2] / "course"
LESSONS = sorted(COURSE.glob("[0-9]*.py"))
CUBE = (4096,) * 3
LADDERS = CUBE, (2048, 3072, 1536), (1024, 512, 512)
f16, bf16, f32, f64, s8, e4m3 = np.float16, cn.bfloat16, np.float32, np.float64, np.int8, cn.float8_e4m3fn


def operands(shape, dtype, result, b_order):
    m, n, k = shape
    return Operand((m, k), dtype), Operand((k, n), dtype, order=b_order), Operand((m, n), result)


def _names(statement, context):
    return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, context)}


@functools.cache
def definitions(path, *wanted):
    """Runs only those statements of a lesson on which the `wanted` names depend, as the rest takes far longer."""
    statements, needed, kept = ast.parse(path.read_text()).body, set(wanted), []
    for statement in reversed(statements):
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            defined = {statement.name}
            own = _names(statement, ast.Store) | {x.arg for x in ast.walk(statement) if isinstance(x, ast.arg)}
        else:
            defined, own = _names(statement, ast.Store) if isinstance(statement, ast.Assign) else set(), set()
        if defined & needed or isinstance(statement, ast.Import | ast.ImportFrom):
            needed = needed - defined | _names(statement, ast.Load) - own
            kept.insert(0, statement)
    found = {"__name__": path.stem}
    exec(compile(ast.Module(kept, []), str(path), "exec"), found)
    return found


def _called(path, call, arrays=None, shape=CUBE):
    """The case that evaluates `call` among a lesson's names. By default `arrays` are those of its product."""
    lesson = definitions(path, "DTYPE", "B_ORDER", *sorted(_names(ast.parse(call), ast.Load) - {"arrays"}))
    arrays = arrays or operands(shape, lesson["DTYPE"], np.int32 if lesson["DTYPE"] == s8 else f32, lesson["B_ORDER"])
    return Case(eval(f"lambda *arrays: {call}", lesson), arrays)


def single(*shape):
    return operands(shape, f32, f32, "C")


def half(*shape):
    return operands(shape, f16, f32, "F")


def by_library(op_class, tile, stages, **others):
    """The text of a call, with its configuration pinned."""
    config = {"op_class": op_class, "threadblock": tile, "stages": stages, "split_k": 1, **others}
    return f"cn.gemm(*arrays[:2], out=arrays[2], config=cn.GemmConfig(**{config}))"


SHORT, LONG = (Operand((1 << 20,)),) * 2, (Operand((1 << 24,)),) * 2
LAYER = *operands((8192, 4096, 1024), f16, f16, "F"), Operand((4096,), f16)
TWO_KERNELS = (
    "(run_product(*arrays[:2], arrays[3], unchanged), "
    "add_up[(arrays[2].shape[1] // TILE, arrays[2].shape[0]), TILE](arrays[3], arrays[2], shifted_relu))"
)
TWO_PASSES = (
    f"({by_library('wgmma', (128, 256, 64), 4, cluster=(2, 1), swap_operands=False)}, "
    "second_pass[(4, 8192), 128](*arrays[2:]))"
)
#: What the lessons compare, apart from each one's `multiply(a, b, d)`.
COMPARED = [
    (1, "one block", "with_one_block(*arrays)", SHORT),
    (1, "many blocks", "with_many_blocks(*arrays)", SHORT),
    (2, "before", "multiply_by_rows(*arrays)", single(1024, 128, 64)),
    (2, "after", "multiply(*arrays)", single(1024, 128, 64)),
    (3, "before", "multiply(*arrays, down_a_column)", single(1024, 1024, 1024)),
    (3, "after", "multiply(*arrays)", single(1024, 1024, 1024)),
    (4, "4 steps", "in_one_pass(*arrays, 4)", LONG),
    (4, "512 steps", "in_one_pass(*arrays, 512)", LONG),
    (4, "four passes", "in_many_passes(*arrays, 4)", LONG),
    (5, "two blocks fit", "run(*arrays, 1, 100_000)", LONG),
    (5, "all blocks fit", "run(*arrays, 1, 0)", LONG),
    (5, "16 loads to a thread", "run(*arrays, 16, 100_000)", LONG),
    (6, "tiles of 8", "multiply(*arrays, 8)", None),
    (6, "before", "untiled[(32, 32), (32, 32)](*arrays)", single(1024, 1024, 1024)),
    (6, "after", "multiply(*arrays)", single(1024, 1024, 1024)),
    (7, "one result to a thread", "multiply(*arrays, 1, 1)", None),
    (7, "before", "multiply(*arrays, 1, 1)", single(2048, 2048, 2048)),
    (7, "after", "multiply(*arrays)", single(2048, 2048, 2048)),
    (8, "with conflicts", "multiply(*arrays, plain)", None),
    (8, "before", "multiply(*arrays, plain)", single(2048, 2048, 2048)),
    (8, "after", "multiply(*arrays)", single(2048, 2048, 2048)),
    (9, "before", by_library("simt", (128, 128, 8), 2), None),
    (10, "before", "one_stage[(16, 8), parts.threads, 0, STAGE_BYTES](*arrays)", half(1024, 2048, 2048)),
    (10, "after", "multiply(*arrays)", half(1024, 2048, 2048)),
    (11, "by bytes", "multiply(*arrays, by_bytes)", None),
    (12, "before", TWO_KERNELS, (*half(4096, 4096, 256), Operand((1, 4096, 4096)))),
    (12, "after", "multiply(*arrays, shifted_relu)", half(4096, 4096, 256)),
    (12, "whole", "multiply(*arrays, shifted_relu)", half(128, 128, 16384)),
    (12, "sliced", TWO_KERNELS, (*half(128, 128, 16384), Operand((32, 128, 128)))),
    (13, "by cp.async", "with_cp_async(*arrays)", None),
    (14, "before", by_library("tensorop", (128, 256, 64), 3), None),
    (15, "a block to a tile", "multiply(*arrays, blocks=512)", None),
    (15, "before", "multiply(*arrays, blocks=512)", half(4096, 4096, 512)),
    (15, "after", "multiply(*arrays)", half(4096, 4096, 512)),
    (16, "before", TWO_PASSES, LAYER),
    (16, "after", "multiply(*arrays[:3], activation, arrays[3])", LAYER),
]


def _name(path):
    return f"lesson {path.stem.replace('_', ' ')}"


def ladder(shape):
    """Each lesson's own product."""
    suffix = "" if shape == CUBE else f" at {' x '.join(map(str, shape))}"
    paths = [path for path in LESSONS if "\ndef multiply(" in path.read_text()]
    return {_name(path) + suffix: _called(path, "multiply(*arrays)", shape=shape) for path in paths}


def lessons():
    return ladder(CUBE) | {
        f"{_name(LESSONS[number - 1])}: {variant}": _called(LESSONS[number - 1], call, arrays)
        for number, variant, call, arrays in COMPARED
    }


def other_lessons():
    return {name: case for shape in LADDERS[1:] for name, case in ladder(shape).items()}


class Solution:
    """The case of an exercise's solution, at the size at which it is graded."""

    rotates = True

    def __init__(self, path):
        names = runpy.run_path(str(path))
        self.exercise, self.run = names["exercise"], names[names["exercise"].name]

    @functools.cached_property
    def operands(self):
        return tuple(map(Given, self.exercise.arrays(np.random.default_rng(0), *self.exercise.timed)))


def solutions():
    """All but that of lesson 12, which keeps its partial sums in an array on the host."""
    paths = [path for path in sorted(COURSE.glob("solutions/*.py")) if not path.name.startswith("12")]
    return {f"solution {path.stem.replace('_', ' ')}": Solution(path) for path in paths}


def plan(shape, dtype, result, b_order, op_class, tile, stages, cluster=(1, 1), split_k=1, mode=None):
    config = cn.GemmConfig(
        op_class=op_class,
        threadblock=tile,
        stages=stages,
        cluster=cluster,
        split_k=None if mode == "stream_k" else split_k,
        split_k_mode=mode,
        swap_operands=False,
    )
    name = f"{op_class} {np.dtype(dtype)} {'x'.join(map(str, shape))} in tiles of {'x'.join(map(str, tile))}"
    case = Case(lambda a, b, d: cn.gemm(a, b, out=d, config=config), operands(shape, dtype, result, b_order))
    return name + (f", {mode}" if mode else ""), case


PLANS = dict(
    [
        plan(CUBE, bf16, bf16, "F", "wgmma", (128, 256, 64), 4, (2, 1)),
        plan(CUBE, f16, f32, "C", "wgmma", (128, 128, 64), 4),
        plan(CUBE, f16, f16, "F", "wgmma", (64, 64, 64), 4),
        plan((8192, 8192, 2048), bf16, bf16, "F", "wgmma", (256, 128, 64), 4, (1, 2)),
        plan((1024,) * 3, f16, f16, "F", "wgmma", (128, 64, 64), 6),
        plan((512,) * 3, bf16, bf16, "F", "wgmma", (64, 64, 64), 4),
        plan((64, 8192, 8192), bf16, bf16, "F", "wgmma", (64, 64, 128), 6),
        plan((8192, 8192, 128), bf16, bf16, "F", "wgmma", (128, 128, 64), 4),
        plan((256, 256, 65536), bf16, f32, "F", "wgmma", (128, 128, 64), 4, split_k=32, mode="parallel"),
        plan((512, 512, 16384), f16, f32, "F", "wgmma", (128, 128, 64), 4, split_k=4, mode="serial"),
        plan((1536, 1536, 8192), bf16, bf16, "F", "wgmma", (128, 128, 64), 4, mode="stream_k"),
        plan((256, 256, 16384), bf16, bf16, "F", "wgmma", (128, 128, 64), 4),
        plan((2047, 2049, 2045), bf16, bf16, "F", "wgmma", (128, 128, 64), 4),
        plan(CUBE, s8, np.int32, "F", "wgmma", (128, 256, 128), 3),
        plan(CUBE, e4m3, bf16, "F", "wgmma", (128, 128, 128), 4),
        plan((2048, 4096, 4096), s8, np.int32, "C", "wgmma", (128, 128, 128), 3),
        plan(CUBE, f16, f16, "F", "tensorop", (128, 128, 32), 4),
        plan((2048,) * 3, bf16, f32, "C", "tensorop", (128, 256, 64), 3),
        plan((2048,) * 3, f64, f64, "F", "tensorop", (128, 64, 16), 3),
        plan((2048,) * 3, s8, np.int32, "F", "tensorop", (64, 64, 64), 3),
        plan(CUBE, f32, f32, "C", "simt", (128, 128, 8), 2),
        plan((1024,) * 3, f32, f32, "F", "simt", (64, 64, 16), 2),
        plan((2048,) * 3, f16, f32, "F", "wmma", (128, 128, 32), 2),
        plan((1024,) * 3, f64, f64, "C", "simt", (64, 64, 8), 2),
    ]
)
OTHER_PLANS = dict(
    [
        plan((8192,) * 3, f16, f16, "C", "wgmma", (128, 256, 64), 4, (2, 1)),
        plan((3072, 5120, 1280), bf16, f32, "F", "wgmma", (128, 192, 64), 4),
        plan((2048,) * 3, bf16, bf16, "C", "wgmma", (256, 128, 64), 3),
        plan((6144, 2048, 512), f16, f16, "F", "wgmma", (64, 256, 64), 4, (2, 1)),
        plan((1280, 1280, 1280), bf16, bf16, "F", "wgmma", (128, 128, 64), 5),
        plan((16, 14336, 4096), f16, f16, "F", "wgmma", (64, 128, 64), 6),
        plan((384, 4096, 11008), bf16, bf16, "F", "wgmma", (128, 128, 64), 4, mode="stream_k"),
        plan((128, 1024, 32768), f16, f16, "F", "wgmma", (128, 128, 64), 4, split_k=16, mode="parallel"),
        plan((32768, 256, 256), bf16, bf16, "F", "wgmma", (128, 256, 64), 3),
        plan((200, 328, 264), f16, f32, "F", "wgmma", (64, 64, 64), 3),
        plan((3001, 1003, 777), f16, f16, "C", "wgmma", (128, 128, 64), 4),
        plan((6144, 6144, 3072), e4m3, f16, "F", "wgmma", (128, 128, 128), 4, (2, 1)),
        plan((1536, 3072, 6144), s8, np.int32, "F", "wgmma", (128, 128, 128), 4),
        plan((3072,) * 3, bf16, bf16, "F", "tensorop", (256, 128, 32), 3),
        plan((1536, 1536, 4096), f16, f32, "C", "tensorop", (64, 128, 64), 4),
        plan((512, 768, 2048), f16, f16, "F", "tensorop", (64, 64, 32), 2),
        plan((4096, 2048, 1024), s8, np.int32, "F", "tensorop", (128, 128, 64), 4),
        plan((1536,) * 3, f64, f64, "C", "tensorop", (64, 64, 16), 4),
        plan((3072, 2048, 1024), f32, f32, "F", "simt", (128, 64, 8), 2),
        plan((768,) * 3, f32, f32, "C", "simt", (32, 64, 16), 2),
        plan((1536,) * 3, f16, f16, "C", "wmma", (64, 64, 32), 2),
    ]
)
