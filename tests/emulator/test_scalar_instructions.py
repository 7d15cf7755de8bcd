"""Lane-by-lane instructions on random bits: against the PTX manual's definitions, and against a GPU."""

import itertools

import numpy as np
import pytest

import cutlass_numba as cn

THREADS = 256
INTEGERS = {"u16": "h", "s16": "h", "u32": "r", "s32": "r", "u64": "l", "s64": "l"}
FLOATS, MODES = {"f16": "h", "bf16": "h", "f32": "r", "f64": "l"}, ("rn", "rz", "rm", "rp")
WORDS = {"h": np.uint16, "r": np.uint32, "l": np.uint64}

# The opcode, and the register of its result and of each source. "c" is a small count.
EXACT = [
    *(
        (f"{op}.{t}", r * 3)
        for op in ("add", "sub", "mul.lo", "mul.hi", "min", "max", "div", "rem")
        for t, r in INTEGERS.items()
    ),
    *((f"shr.{t}", r + r + "c") for t, r in INTEGERS.items()),
    *((f"{op}.b{bits}", r * 3) for op in ("and", "or", "xor") for bits, r in ((32, "r"), (64, "l"))),
    *((f"{op}.{t}", "rrrr") for op in ("mad.lo", "mad.hi", "sad") for t in ("u32", "s32")),
    *(
        (f"{op}.{a}.{b}", "rrrr")
        for op in ("dp4a", "dp2a.lo", "dp2a.hi")
        for a in ("u32", "s32")
        for b in ("u32", "s32")
    ),
    *((f"prmt.b32{mode}", "rrrr") for mode in ("", ".f4e", ".b4e", ".rc8", ".ecl", ".ecr", ".rc16")),
    *((f"shf.{way}.{mode}.b32", "rrrc") for way in "lr" for mode in ("clamp", "wrap")),
    *((f"{op}.b32", "rr") for op in ("popc", "clz", "brev", "not", "cnot")),
    *((f"bfe.{t}", r + r + "cc") for t, r in list(INTEGERS.items())[2:]),
    *[("bfi.b32", "rrrcc"), ("shl.b64", "llc"), ("bfind.s32", "rr"), ("bfind.shiftamt.u64", "rl"), ("clz.b64", "rl")],
    *[("mul.wide.s32", "lrr"), ("mul24.hi.s32", "rrr"), ("add.sat.s32", "rrr"), ("abs.s32", "rr"), ("neg.s64", "ll")],
    *[
        ("bmsk.clamp.b32", "rcc"),
        ("szext.wrap.s32", "rrc"),
        ("cvt.pack.sat.s8.s32.b32", "rrrr"),
        ("cvt.pack.sat.u4.s32.b32", "rrrr"),
    ],
    *((f"set.{test}.u32.f32", "rrr") for test in ("eq", "ne", "lt", "geu", "neu", "nan")),
    *((f"cvt.{a}.{b}", INTEGERS[a] + INTEGERS[b]) for a, b in itertools.permutations(INTEGERS, 2)),
    *[("cvt.sat.u16.s32", "hr"), ("cvt.sat.s32.u64", "rl"), ("cvt.sat.s8.s32", "rr")],
    *(
        (f"cvt.{m}i.{a}.{b}", INTEGERS[a] + FLOATS[b])
        for m in MODES
        for a in ("s32", "u32", "s64")
        for b in ("f32", "f64")
    ),
    *(
        (f"cvt.{m}.{a}.{b}", FLOATS[a] + INTEGERS[b])
        for m in MODES
        for a in ("f16", "f32", "f64")
        for b in ("s32", "u64")
    ),
    *((f"cvt.{m}.{a}.f32", "hr") for m in ("rn", "rz", "rn.relu", "rn.satfinite") for a in ("f16", "bf16")),
    *((f"cvt.rn.{t}x2.f32", "rrr") for t in ("f16", "bf16")),
    *((f"cvt.rn.satfinite.{t}x2.f32", "hrr") for t in ("e4m3", "e5m2")),
    *((f"cvt.rn.f16x2.{t}x2", "rh") for t in ("e4m3", "e5m2")),
    *[("cvt.f32.f16", "rh"), ("cvt.rn.tf32.f32", "rr"), ("cvt.rn.f16.f64", "hl")],
]
# Which NaN these give is not defined.
ROUNDED = [
    *((f"{op}.{m}.{t}", FLOATS[t] * 3) for op in ("add", "mul", "div") for m in MODES for t in ("f32", "f64")),
    *((f"fma.{m}.{t}", FLOATS[t] * 4) for m in MODES for t in ("f32", "f64")),
    *((f"{op}.{m}.f32", "rr") for op in ("sqrt", "rcp") for m in MODES),
    *((f"cvt.{m}.f32.f64", "rl") for m in MODES),
    *((f"{op}.{t}", FLOATS[t] * 3) for op in ("min", "max") for t in FLOATS),
    *[
        ("fma.rn.f16", "hhhh"),
        ("fma.rn.bf16", "hhhh"),
        ("add.ftz.f32", "rrr"),
        ("mul.sat.f32", "rrr"),
        ("cvt.rni.f32.f32", "rr"),
    ],
]


def random_bits():
    bits = np.random.default_rng(0).integers(0, 2**64, (4, THREADS), np.uint64)
    bits[:, :64] >>= np.arange(64, dtype=np.uint64)
    moderate = np.random.default_rng(1).normal(0, 100, (4, 64))
    bits[:, 64:128], bits[:, 128:192] = moderate.view(np.uint64), moderate.astype(np.float32).view(np.uint32)
    bits[:, 192:200] = [0, 1, 2**64 - 1, 2**31, 0x7F800000, 0x7FC00000, 0x7FF << 52, 2**63]
    return bits


def outputs(cases, backend):
    calls = []
    for opcode, registers in cases:
        operands = ", ".join(f"${i}" for i in range(len(registers)))
        calls.append(
            (cn.inline_ptx(f"{opcode} {operands};", "=" + ",".join(registers.replace("c", "r"))), registers[1:])
        )

    @cn.jit
    def kernel(bits, out):
        own = [bits[i, cn.cuda.threadIdx.x] for i in range(4)]
        for row, (call, sources) in enumerate(calls):
            given = [np.uint32(x) % 70 if r == "c" else WORDS[r](x) for x, r in zip(own, sources, strict=False)]
            out[row, cn.cuda.threadIdx.x] = call(*given)

    out = np.zeros((len(cases), THREADS), np.uint64)
    with cn.options(backend=backend):
        kernel[1, THREADS](random_bits(), out)
    return out


def signed(x, bits=32):
    return (x + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


DEFINITIONS = {
    ("mul.hi.s64", "lll"): lambda a, b, c, d: signed(a, 64) * signed(b, 64) >> 64,
    ("mul.hi.u64", "lll"): lambda a, b, c, d: a * b >> 64,
    ("mad.hi.s32", "rrrr"): lambda a, b, c, d: (signed(a) * signed(b) >> 32) + c,
    ("shr.s32", "rrc"): lambda a, b, c, d: signed(a) >> b % 2**32 % 70,
    ("shf.r.wrap.b32", "rrrc"): lambda a, b, c, d: (b << 32 | a % 2**32) >> c % 2**32 % 70 % 32,
    ("brev.b32", "rr"): lambda a, b, c, d: int(f"{a % 2**32:032b}"[::-1], 2),
    ("clz.b64", "rl"): lambda a, b, c, d: 64 - a.bit_length(),
    ("dp4a.s32.u32", "rrrr"): lambda a, b, c, d: c + sum(signed(a >> i, 8) * (b >> i & 255) for i in (0, 8, 16, 24)),
    ("cvt.sat.u16.s32", "hr"): lambda a, b, c, d: min(max(signed(a), 0), 65535),
}


def test_integer_instructions_follow_their_definitions(backend_name):
    inputs = random_bits().T.tolist()
    for ((opcode, registers), define), row in zip(
        DEFINITIONS.items(), outputs(list(DEFINITIONS), backend_name), strict=True
    ):
        size = 256 ** np.dtype(WORDS[registers[0]]).itemsize
        assert row.tolist() == [define(*own) % size for own in inputs], opcode


def test_the_emulator_knows_every_listed_instruction():
    assert outputs(EXACT + ROUNDED, "emulator").any(axis=1).all()


@pytest.mark.gpu
@pytest.mark.parametrize("cases", [EXACT, ROUNDED], ids=["exact", "rounded"])
def test_the_gpu_and_the_emulator_give_the_same_bits(cases):
    wrong = []
    for (opcode, registers), gpu, emulated in zip(
        cases, outputs(cases, "gpu"), outputs(cases, "emulator"), strict=True
    ):
        differs = gpu != emulated
        if cases is ROUNDED:
            dtype = cn.bfloat16 if "bf16" in opcode else f"f{np.dtype(WORDS[registers[0]]).itemsize}"
            differs &= ~(
                np.isnan(gpu.astype(WORDS[registers[0]]).view(dtype))
                & np.isnan(emulated.astype(WORDS[registers[0]]).view(dtype))
            )
        if differs.any():
            at = differs.argmax()
            inputs = [hex(x) for x in random_bits()[:3, at].tolist()]
            wrong.append(f"{opcode}, {differs.sum()} times, as on {inputs}: {gpu[at]:#x} != {emulated[at]:#x}")
    assert not wrong, "\n".join(wrong)
