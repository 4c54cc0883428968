"""The GPU's decoder for Marlin's layout (see `marlin.py`), by itself and inside a GEMM.

The kernels work on squares of 64 by 64 values. vLLM pads both sides of each matrix to that size, so a square is read
without a mask and never lies in both gate and up. HEIGHT and WIDTH are the sizes without that padding.
"""

import triton
import triton.language as tl

from postrain.nvfp4.triton_kernels import widen


@triton.jit
def _decode_square(codes: tl.tensor, scales: tl.tensor, corner: tl.tensor, PADDED_HEIGHT: tl.constexpr) -> tl.tensor:
    """Returns `[64, 64]` values. `corner` is the position of the square's first block scale."""
    words = tl.load(codes + 2 * (corner + tl.arange(0, 4)[:, None] * PADDED_HEIGHT) + tl.arange(0, 128)[None, :])
    code = (words[:, :, None] >> (4 * tl.arange(0, 8))[None, None, :]) & 15
    # Slowest first: the block, row % 8, column // 2 % 4, row // 16, column % 2, row // 8 % 2 and column // 8.
    code = tl.reshape(code, (4, 8, 4, 4, 2, 2, 2))
    code = tl.reshape(tl.permute(code, (3, 5, 1, 0, 6, 2, 4)), (64, 4, 16))
    row = tl.arange(0, 64)[:, None]
    place = row % 8 * 8 + row // 32 * 4 + row // 8 % 2 * 2 + row // 16 % 2
    bits = tl.load(scales + corner + tl.arange(0, 4)[None, :] * PADDED_HEIGHT + place).to(tl.int32)
    # A scale's exponent is biased by 22. 2**14 makes up the difference between float16's bias and E2M1's.
    scale = tl.where(bits == 0, 0, (bits << 20) + ((127 - 22 + 14) << 23)).to(tl.float32, bitcast=True)
    return tl.reshape(widen((code & 7) << 9, code >> 3) * scale[:, :, None], (64, 64))


@triton.jit
def _lines(
    top: tl.tensor, HEIGHT: tl.constexpr, PADDED_HEIGHT: tl.constexpr, PARTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the matrix's row for each of 64 padded rows from `top` on, and whether it is one and not padding."""
    within = top % (PADDED_HEIGHT // PARTS) + tl.arange(0, 64)[:, None]
    return top // (PADDED_HEIGHT // PARTS) * (HEIGHT // PARTS) + within, within < HEIGHT // PARTS


@triton.jit
def marlin_decode_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_HEIGHT: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """`out` = code * block scale. Each program decodes one square of one expert."""
    left = tl.program_id(0) * 64
    top = tl.program_id(1) * 64
    expert = tl.program_id(2).to(tl.int64)
    square = _decode_square(codes, scales, (expert * PADDED_WIDTH + left) // 16 * PADDED_HEIGHT + top, PADDED_HEIGHT)
    line, is_line = _lines(top, HEIGHT, PADDED_HEIGHT, PARTS)
    column = left + tl.arange(0, 64)[None, :]
    inside = is_line & (column < WIDTH)
    tl.store(out + (expert * HEIGHT + line) * WIDTH + column, square.to(out.dtype.element_ty), mask=inside)


@triton.jit
def marlin_fused_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    global_scales: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_HEIGHT: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    FORWARD: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """`x @ W.T` if FORWARD, else `x @ W`. A program takes one (expert, start, end) of `tiles`, and 64 columns."""
    padded_depth: tl.constexpr = PADDED_WIDTH if FORWARD else PADDED_HEIGHT
    tile = tiles + 3 * tl.program_id(1)
    first = tl.program_id(0) * 64
    expert = tl.load(tile).to(tl.int64)
    row = tl.load(tile + 1).to(tl.int64) + tl.arange(0, ROWS)[None, :]
    real = row < tl.load(tile + 2)
    along = tl.arange(0, 64)[:, None]
    sums = tl.zeros((64, ROWS), tl.float32)
    for done in range(0, padded_depth, 64):
        top = first if FORWARD else done
        left = done if FORWARD else first
        corner = (expert * PADDED_WIDTH + left) // 16 * PADDED_HEIGHT + top
        square = _decode_square(codes, scales, corner, PADDED_HEIGHT).to(x.dtype.element_ty)
        if FORWARD:
            inputs = tl.load(x + row * WIDTH + left + along, mask=real & (left + along < WIDTH), other=0.0)
        else:
            line, is_line = _lines(top, HEIGHT, PADDED_HEIGHT, PARTS)
            inputs = tl.load(x + row * HEIGHT + line, mask=real & is_line, other=0.0)
        sums = tl.dot(square if FORWARD else tl.trans(square), inputs, sums, input_precision="ieee")
    result = (sums * tl.load(global_scales + expert)).to(out.dtype.element_ty)
    if FORWARD:
        column, is_column = _lines(first, HEIGHT, PADDED_HEIGHT, PARTS)
        tl.store(out + row * HEIGHT + column, result, mask=real & is_column)
    else:
        tl.store(out + row * WIDTH + first + along, result, mask=real & (first + along < WIDTH))
