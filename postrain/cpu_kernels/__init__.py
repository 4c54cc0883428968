"""The kernels that both engines run on a CPU. numba compiles them, so the machine needs no compiler.

`gemm`, `attention`, `rowwise` and `routing` take PyTorch's tensors, and `graph` replays their launches. The other
modules are their parts, and pass memory by address. All sums are float32. Each runs in a fixed order, so a row's result
depends neither on the other rows nor on the threads.
"""
