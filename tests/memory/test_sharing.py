from pathlib import Path

import torch

from postrain.memory.sharing import share


def test_equal_bytes_come_from_one_file_and_a_tensor_that_only_starts_alike_keeps_its_own(tmp_path):
    padded = torch.randn(300_000)
    tensors = [padded, padded[:-64].clone(), torch.cat([padded[:-1], torch.zeros(1)])]
    before = [tensor.clone() for tensor in tensors]
    view = padded[1:]
    share(tensors, tmp_path)
    assert view.data_ptr() == padded[1:].data_ptr()
    torch.testing.assert_close(tensors, before, atol=0, rtol=0)
    (file,) = tmp_path.iterdir()
    assert Path("/proc/self/maps").read_text().count(str(file)) == 2
