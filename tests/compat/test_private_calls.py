"""Private functions of PyTorch and transformers that postrain calls where they are needed, without patching them."""

import torch


def test_a_storage_can_take_anothers_memory_and_its_views_follow():
    tensor = torch.zeros(4)
    view = tensor[2:]
    tensor.untyped_storage()._swap_data_ptr_(torch.arange(4.0).untyped_storage())
    assert view.tolist() == [2, 3]


def test_torch_says_whether_the_cpu_multiplies_bfloat16():
    assert torch.cpu._is_avx512_bf16_supported() in (False, True)


def test_transformers_gives_the_jinja_environment_that_knows_its_own_tags():
    from transformers.utils.chat_template_utils import _compile_jinja_template

    text = "{% generation %}{{ answer }}{% endgeneration %}"
    assert _compile_jinja_template(text).environment.parse(text).body
