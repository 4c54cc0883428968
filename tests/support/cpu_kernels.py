"""Checks of the CPU's attention and row kernels against PyTorch's autograd in float64."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

from postrain.cpu_kernels import rowwise
from postrain.cpu_kernels.attention import Sequences, attend
from postrain.trainer import cpu_ops
from postrain.trainer.packing import Segment

DTYPES = (torch.float32, torch.bfloat16)
# A shared beginning, two prompts after it with their completions, and a sequence by itself
SEGMENTS = [Segment(5), Segment(120, (0,)), Segment(1, (0, 1)), Segment(170, (0, 1)), Segment(3, (0,)), Segment(50)]
HEADS = [(4, 2, 64, 64), (3, 3, 24, 10), (7, 1, 200, 130)]  # of queries, of keys, and the widths of keys and values


def assert_same_function(ours, theirs, *inputs):
    """Compares the results, and the gradients of all inputs."""
    tolerance = 3e-6 if all(each.dtype == torch.float32 for each in inputs) else 4e-3
    mine = [each.clone().requires_grad_() for each in inputs]
    exact = [each.double().requires_grad_() for each in inputs]
    got = ours(*mine)
    want = theirs(*exact)
    tolerance = 4e-3 if got.dtype == torch.bfloat16 else tolerance
    grad = torch.randn(got.shape).to(got.dtype)
    got_all = got, *torch.autograd.grad(got, mine, grad)
    want_all = want, *torch.autograd.grad(want, exact, grad.double())
    for one, other in zip(got_all, want_all, strict=True):
        assert one.shape == other.shape
        assert (one - other).norm() < tolerance * other.norm()


def masked_attention(query, key, value, scale):
    owner = torch.repeat_interleave(torch.tensor([segment.length for segment in SEGMENTS]))
    sees = torch.tensor([[j == i or j in each.after for j in range(len(SEGMENTS))] for i, each in enumerate(SEGMENTS)])
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * scale
    weights = scores.masked_fill(~sees[owner][:, owner].tril(), -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, value)


def check_attention(dtype, heads, key_heads, key_width, value_width):
    torch.manual_seed(0)
    tokens = sum(segment.length for segment in SEGMENTS)
    shapes = (heads, key_width), (key_heads, key_width), (key_heads, value_width)
    inputs = [torch.randn(tokens, *shape).to(dtype) for shape in shapes]
    ours = partial(cpu_ops.attention, segments=SEGMENTS, scale=0.2)
    assert_same_function(ours, partial(masked_attention, scale=0.2), *inputs)


def check_decoding(dtype, heads, key_heads, key_width, value_width):
    """Decodes many sequences at once, and one alone, from keys that lie scattered among NaNs."""
    torch.manual_seed(0)
    query = torch.randn(150, heads, key_width).to(dtype)
    both = torch.randn(150, key_heads, key_width + value_width).to(dtype)
    widths = [key_width, value_width]
    prefilled = torch.zeros(150, heads, value_width, dtype=dtype)
    attend(query, *both.split(widths, 2), Sequences(np.array([[0, 150, 0, 150]]), np.arange(150)), 0.1, prefilled)
    places = np.random.default_rng(0).permutation(300)[:150]
    cache = torch.full((300, *both.shape[1:]), torch.nan, dtype=dtype)
    cache[places] = both
    for tokens in ([*range(20), 31, 32, 127, 128, 149], [130]):
        decoded = torch.zeros_like(prefilled)
        spans = np.array([[token, 1, 0, token + 1] for token in tokens])
        attend(query, *cache.split(widths, 2), Sequences(spans, places), 0.1, decoded)
        assert torch.equal(decoded[tokens], prefilled[tokens])
        decoded[tokens] = 0
        assert not decoded.any()


def check_storing(dtype):
    keys, values = torch.randn(5, 3, 50).to(dtype)[:, :, 10:].chunk(2, 2)
    cache = torch.randn(6, 3, 4, 40).to(dtype)
    want = cache.clone()
    for token, block, slot in [(0, 5, 3), (2, 0, 0), (3, 2, 1)]:
        want[block, :, slot] = torch.cat([keys[token], values[token]], 1)
    rowwise.store(keys, values, cache, np.array([23, -1, 0, 9]))
    assert torch.equal(cache, want)


def check_rms_norm(dtype, zero_centered):
    torch.manual_seed(0)
    norm = torch.nn.RMSNorm(301, 0.5, dtype=dtype).requires_grad_(False)
    norm.weight.normal_()
    weight = norm.weight.double() + zero_centered
    ours = partial(cpu_ops.rms_norm, norm=norm, zero_centered=zero_centered)
    assert_same_function(ours, lambda x: F.rms_norm(x, (301,), weight, 0.5), torch.randn(110, 2, 301))


def check_swiglu(dtype):
    torch.manual_seed(0)
    gate, up = (3 * torch.randn(2, 220, 301)).to(dtype)
    gate[0, :4] = torch.tensor([-200, -80, 80, 200])
    assert_same_function(cpu_ops.swiglu, lambda g, u, w: F.silu(g) * u * w[:, None], gate, up, torch.rand(220))


def check_logprobs_and_entropy():
    torch.manual_seed(0)
    logits = 4 * torch.randn(19, 5003) + 30
    logits[0, 7] = 500
    labels = torch.randint(5003, (19,))

    def theirs(logits):
        logprobs = (0.7 * logits).log_softmax(1)
        return torch.stack([logprobs[range(19), labels], -(logprobs.exp() * logprobs).sum(1)])

    assert_same_function(lambda x: torch.stack(cpu_ops.logprobs_and_entropy(x, labels, 0.7)), theirs, logits)


def check_drawing():
    """Each number is the middle of one token's share of [0, 1). Tokens without a share are never drawn."""
    torch.manual_seed(0)
    logits = torch.randn(700)
    logits[:3] = logits[120:400] = logits[-2:] = -torch.inf
    shares = logits.double().softmax(0)
    (tokens,) = torch.where(shares > 0)
    middles = (shares.cumsum(0) - shares / 2)[tokens]
    uniform = torch.cat([middles, torch.tensor([0, 1 - 2**-53], dtype=torch.float64)])
    assert rowwise.draw(logits.expand(len(uniform), -1), uniform).tolist() == [*tokens.tolist(), 3, 697]
    assert rowwise.draw(torch.full((1, 700), torch.nan), torch.tensor([0.5])).tolist() == [0]
    assert rowwise.draw(torch.zeros(2, 5), torch.tensor([0.1, 0.7])).tolist() == [0, 3]
    assert rowwise.draw(torch.zeros(0, 5), torch.zeros(0)).tolist() == []


def check_rotation(dtype):
    """The bits are those of PyTorch's own steps, which the trainer takes."""
    torch.manual_seed(0)
    rows = torch.randn(9, 200).to(dtype)
    before = rows.clone()
    cos_sin = torch.randn(9, 20).to(dtype)
    cos, sin = cos_sin[:, None].chunk(2, 2)
    first, second, rest = before[:, :144].unflatten(1, (3, 48)).split([10, 10, 28], 2)
    want = torch.cat([first * cos - second * sin, second * cos + first * sin, rest], 2).flatten(1)
    rowwise.rotate(rows[:, :144], cos_sin, 48)
    assert torch.equal(rows, torch.cat([want, before[:, 144:]], 1))


def check_sum_of_rows(dtype):
    source = torch.randn(6, 37).to(dtype)
    out = torch.ones(3, 37, dtype=dtype)
    rowwise.sum_rows(source, torch.tensor([[5, 0, 2], [-1, -1, -1], [1, -1, 1]]), out)
    want = torch.stack([source[[5, 0, 2]].double().sum(0), torch.zeros(37), 2 * source[1]])
    torch.testing.assert_close(out, want.to(dtype))


def check_all_row_kernels():
    check_logprobs_and_entropy()
    check_drawing()
    for dtype in DTYPES:
        check_attention(dtype, *HEADS[-1])
        check_decoding(dtype, *HEADS[-1])
        check_storing(dtype)
        check_rms_norm(dtype, zero_centered=True)
        check_swiglu(dtype)
        check_rotation(dtype)
        check_sum_of_rows(dtype)
