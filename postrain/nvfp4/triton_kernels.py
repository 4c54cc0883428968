"""The NVFP4 decoder for GPUs, by itself and inside a GEMM."""

import triton
import triton.language as tl


@triton.jit
def widen(bits: tl.tensor, sign: tl.tensor) -> tl.tensor:
    """A small float whose exponent and mantissa have been shifted into float16's fields, before its bias is fixed.

    float16 converts subnormals exactly, and every GPU has it.
    """
    return (bits | (sign << 15)).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _decode(codes: tl.tensor, scales: tl.tensor, block: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """`[blocks, 16]` values for a `[blocks, 1]` column of block numbers."""
    pairs = tl.load(codes + block * 8 + tl.arange(0, 8)[None, :], mask=inside, other=0).to(tl.int32)
    scale = tl.load(scales + block, mask=inside, other=0).to(tl.int32)
    code = tl.interleave(pairs & 15, pairs >> 4)
    # 2**14 and 2**8 make up the difference between float16's exponent bias and E2M1's and E4M3's.
    return widen((code & 7) << 9, code >> 3) * (widen((scale & 127) << 7, scale >> 7) * 4194304.0)


@triton.jit
def decode_kernel(
    codes: tl.tensor, scales: tl.tensor, out: tl.tensor, num_blocks: tl.tensor, BLOCKS: tl.constexpr
) -> None:
    """`out` = code * block scale. Each program decodes BLOCKS blocks of 8 bytes into 16 values each."""
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    inside = block < num_blocks
    values = _decode(codes, scales, block, inside)
    tl.store(out + block * 16 + tl.arange(0, 16)[None, :], values.to(out.dtype.element_ty), mask=inside)


@triton.jit
def fused_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    global_scales: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    FORWARD: tl.constexpr,
    ROWS: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    """`x @ W.T` if FORWARD, else `x @ W`. A program takes one (expert, start, end) of `tiles`, and SIDE columns.

    The weights are the product's left side, as tensor cores want 64 rows there but only 8 columns on the right.
    """
    depth: tl.constexpr = WIDTH if FORWARD else HEIGHT
    columns: tl.constexpr = HEIGHT if FORWARD else WIDTH
    tile = tiles + 3 * tl.program_id(1)
    first = tl.program_id(0) * SIDE
    expert = tl.load(tile).to(tl.int64)
    row = tl.load(tile + 1).to(tl.int64) + tl.arange(0, ROWS)[None, :]
    real = row < tl.load(tile + 2)
    along = tl.arange(0, SIDE)[:, None]
    number = tl.arange(0, SIDE * SIDE // 16)[:, None]
    sums = tl.zeros((SIDE, ROWS), tl.float32)
    for done in range(0, depth, SIDE):
        line = (first if FORWARD else done) + number // (SIDE // 16)
        block = (done if FORWARD else first) // 16 + number % (SIDE // 16)
        inside = (line < HEIGHT) & (block < WIDTH // 16)
        square = _decode(codes, scales, (expert * HEIGHT + line) * (WIDTH // 16) + block, inside)
        square = tl.reshape(square, (SIDE, SIDE)).to(x.dtype.element_ty)
        inputs = tl.load(x + row * depth + done + along, mask=real & (done + along < depth), other=0.0)
        sums = tl.dot(square if FORWARD else tl.trans(square), inputs, sums, input_precision="ieee")
    sums *= tl.load(global_scales + expert)
    tl.store(out + row * columns + first + along, sums.to(out.dtype.element_ty), mask=real & (first + along < columns))
