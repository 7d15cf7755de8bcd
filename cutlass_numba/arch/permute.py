"""`prmt`: picks four bytes out of two registers."""

from cutlass_numba.compiler import inline_ptx

# prmt(a, b, selector): bytes 0 to 3 are a's and 4 to 7 are b's. Each hexadecimal digit of the selector names the
# byte for one place in the result, lowest first.
prmt = inline_ptx("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", pure=True)
