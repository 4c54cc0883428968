"""What postrain.compat.megatron and postrain.compat.cpu.megatron assume of Megatron-Core, and why they are needed."""

import importlib
import inspect
import pickle
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from postrain.errors import PostrainError
from tests.compat import signatures
from tests.compat.probes import calls, changed_signatures, isolated, source

CPU = torch.device("cpu")
NO_CUDA = (RuntimeError, AssertionError)
TRANSFORMER = "megatron.core.transformer"


def preload():
    for module in ("postrain.compat.megatron", "postrain.compat.cpu.megatron", "megatron.core.models.gpt"):
        importlib.import_module(module)


def install_cpu_patches():
    from postrain.compat.cpu.megatron import install

    install(CPU)


@isolated
def test_megatrons_functions_have_the_parameters_that_are_assumed():
    assert not (changed := changed_signatures(signatures.MEGATRON)), changed


@isolated
def test_latent_attention_hands_isinstance_none_without_transformer_engine():
    from megatron.core.transformer import multi_latent_attention as attention

    from postrain.compat.megatron import allow_latent_attention_without_transformer_engine

    assert "isinstance(t, QuantizedTensor)" in source(attention.__name__)
    assert attention.HAVE_TE or attention.QuantizedTensor is None
    allow_latent_attention_without_transformer_engine()
    assert not isinstance(torch.ones(1), attention.QuantizedTensor)


@isolated
def test_a_pickled_tensor_would_make_its_receiver_import_megatron():
    from postrain.compat.megatron_import import keep_megatron_out_of_pickled_tensors

    assert b"megatron.core" in pickle.dumps(torch.arange(3))
    keep_megatron_out_of_pickled_tensors()
    pickled = pickle.dumps(torch.arange(3))
    assert b"megatron.core" not in pickled
    assert pickle.loads(pickled).tolist() == [0, 1, 2]


@isolated
def test_the_router_would_give_tensors_on_a_cpu_to_transformer_engine():
    from megatron.core.transformer.moe import moe_utils

    from postrain.compat.megatron import keep_router_off_transformer_engine

    def logits():
        return moe_utils.router_gating_linear(torch.ones(1, 2), torch.ones(1, 2), None, torch.float32).item()

    moe_utils.te_general_gemm = lambda *_, **__: [torch.zeros(1, 1)]
    assert logits() == 0
    keep_router_off_transformer_engine()
    assert logits() == 2


@isolated
def test_routing_takes_the_experts_that_it_is_given_and_weighs_them_by_its_own_scores():
    from megatron.core.transformer.moe.moe_utils import topk_routing_with_score_function

    from postrain.compat.megatron import override_expert_choice

    assert "router_replay=self.router_replay" in source(f"{TRANSFORMER}.moe.router:TopKRouter")
    router = SimpleNamespace()
    override_expert_choice(router, lambda own: own - 2)
    logits = torch.tensor([[1.0, 3.0, 5.0, 7.0]]).log()
    weights, chosen = topk_routing_with_score_function(logits, 2, router_replay=router.router_replay)
    assert chosen.tolist() == [[True, True, False, False]]
    torch.testing.assert_close(weights, torch.tensor([[0.25, 0.75, 0, 0]]))


@isolated
def test_a_sparse_kernel_declines_in_silence_unless_that_is_refused():
    from megatron.core.transformer.experimental_attention_variant import dsa_kernels

    from postrain.compat.megatron import refuse_sparse_attention_fallback

    config = SimpleNamespace(dsa_kernel_backend="tilelang")
    dsa_kernels._load_backend = lambda _config: SimpleNamespace()  # a backend without any kernel
    assert dsa_kernels._resolve_fused_hook(config, "run_fused_qk_topk") is None
    refuse_sparse_attention_fallback()
    with pytest.raises(PostrainError, match=r"run_fused_qk_topk declined.*trainer\.fused_kernels=false"):
        dsa_kernels._resolve_fused_hook(config, "run_fused_qk_topk")
    assert dsa_kernels._resolve_fused_hook(config, "run_fused_dsa_attention") is None
    assert "def run_fused_dsa_attention" not in source(f"{dsa_kernels.__package__}.dsa_tilelang_kernels")


@isolated
def test_sparse_attention_runs_its_forward_kernel_again_for_the_same_gradients_unless_it_keeps_its_output():
    from megatron.core.transformer.experimental_attention_variant.ops import sparse_mla, tilelang_dsa

    from postrain.compat.megatron import keep_sparse_attention_output
    from tests.support import sparse_kernels

    def kernels_run():
        launched.clear()
        query, key = (each.clone().requires_grad_() for each in inputs)
        output = tilelang_dsa.run_fused_absorbed_sparse_attention(query, key, chosen, 0.05, 512)
        return output, torch.autograd.grad(output, (query, key), output_grad)

    torch.manual_seed(0)
    launched = sparse_kernels.install(sparse_mla)
    inputs = torch.randn(3, 1, 16, 576).bfloat16(), torch.randn(6, 1, 1, 576).bfloat16()
    chosen = torch.tensor([[[0, -1, -1], [2, 0, 1], [4, 3, -1]]])
    output_grad = torch.randn(3, 1, 16, 512).bfloat16()
    megatrons = kernels_run()
    assert launched == ["forward", "forward", "backward"]
    keep_sparse_attention_output()
    torch.testing.assert_close(kernels_run(), megatrons, rtol=0, atol=0)
    assert launched == ["forward", "backward"]


@isolated
def test_deltanet_looks_up_the_kernels_that_are_replaced_and_its_own_fallback_takes_no_packs():
    package = "megatron.core.ssm.gated_delta_net"
    assert calls(f"{package}.gdn", "causal_conv1d")
    assert "self.gated_delta_rule = chunk_gated_delta_rule" in source(f"{package}.gdn:GatedDeltaNet")
    assert re.search(r"\bl2norm\b", source(f"{package}.gdn:GatedDeltaNet._prepare_input_for_gated_delta_rule"))
    assert "if not HAVE_FLA:" in source(f"{package}.common")
    assert "cu_seqlens is not supported" in source(f"{package}.gdn:torch_chunk_gated_delta_rule")


@isolated
def test_megatron_asks_for_cuda_streams_and_devices_which_fail_without_the_patches():
    assert calls(f"{TRANSFORMER}.moe.token_dispatcher", "Stream")
    assert calls(f"{TRANSFORMER}.moe.token_dispatcher", "current_stream")
    assert calls("megatron.core.tensor_parallel.layers", "current_device")
    assert calls("megatron.core.tensor_parallel.random", "get_rng_state")
    names = ("current_device", "Stream", "current_stream", "synchronize", "get_rng_state")
    for name in names:
        with pytest.raises(NO_CUDA):
            getattr(torch.cuda, name)()
    install_cpu_patches()
    for name in names:
        getattr(torch.cuda, name)()
    assert torch.empty(1, device=torch.cuda.current_device()).is_cpu
    assert torch.equal(torch.cuda.random.get_rng_state(device="cuda"), torch.get_rng_state())


@isolated
def test_the_pipeline_schedules_name_cuda_outright():
    from megatron.core.pipeline_parallel import schedules

    assert 'torch.zeros([], dtype=torch.int, device="cuda")' in source(schedules.__name__)
    install_cpu_patches()
    assert schedules.torch.zeros([], dtype=torch.int, device="cuda").is_cpu
    with pytest.raises(NO_CUDA):
        torch.zeros([], device="cuda")  # the rest of the process keeps the real function


@isolated
def test_the_dispatcher_gets_numpy_counts_only_from_a_gpu():
    from megatron.core.transformer.moe import token_dispatcher

    assert calls(token_dispatcher.__name__, "maybe_move_tensor_to_cpu")
    assert isinstance(token_dispatcher.maybe_move_tensor_to_cpu(torch.ones(1), as_numpy=True), torch.Tensor)
    install_cpu_patches()
    assert isinstance(token_dispatcher.maybe_move_tensor_to_cpu(torch.ones(1), as_numpy=True), np.ndarray)


@isolated
def test_the_cpus_routing_gives_megatrons_values_and_gradients():
    from megatron.core.transformer.moe import router, token_dispatcher

    def layer(dtype, count=21):
        x = tokens[:count].to(dtype, copy=True).requires_grad_()
        marked = chosen[:count]
        logits = router.router_gating_linear(x, weight.to(dtype), None, torch.float32)
        rows, probs, order, _, _ = token_dispatcher.permute(x, marked, probs=logits, num_out_tokens=int(marked.sum()))
        weighted = (rows.sin() * probs[:, None]).to(dtype)
        out = token_dispatcher.unpermute(weighted, order, restore_shape=x.shape, routing_map=marked)
        return rows, order, out, *torch.autograd.grad(out, x, x.cos())

    torch.manual_seed(0)
    tokens = torch.randn(21, 40).bfloat16()
    weight = (torch.randn(6, 40) / 6).bfloat16()
    chosen = torch.rand(21, 6) < 0.4
    chosen[:, 2] = chosen[5] = False
    megatrons = layer(torch.float32)
    install_cpu_patches()
    assert token_dispatcher.permute.__module__.startswith("postrain")
    torch.testing.assert_close(layer(torch.float32), megatrons)
    for rounded, exact in zip(layer(torch.bfloat16), megatrons, strict=True):
        assert (rounded.float() - exact).norm() <= 0.01 * exact.float().norm()
    assert [len(each) for each in layer(torch.float32, count=0)] == [0] * 4
    with pytest.raises(ValueError, match="but the dispatcher has 3 rows"):
        token_dispatcher.unpermute(tokens[:3], None, routing_map=chosen)


@isolated
def test_the_dispatcher_sorts_again_unless_it_counts_one_expert():
    from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher

    methods = {name: each for name, each in vars(MoEAlltoAllTokenDispatcher).items() if inspect.isfunction(each)}
    readers = {name for name, each in methods.items() if "self.num_local_experts" in inspect.getsource(each)}
    sorting = {"dispatch_postprocess", "combine_preprocess"}
    assert readers == {"__init__", "preprocess", "_maybe_dtoh_and_synchronize", *sorting}
    for name in sorting:
        assert re.search(r"(?s)if self.num_local_experts > 1:.*sort_chunks_by_idxs\(", inspect.getsource(methods[name]))


@isolated
def test_the_cache_of_rotary_tables_needs_a_cuda_device():
    from megatron.core.models.common.embeddings import RotaryEmbedding

    original = RotaryEmbedding._get_cached_emb
    install_cpu_patches()
    rotary = RotaryEmbedding(kv_channels=2, rotary_percent=1.0, use_cpu_initialization=True)
    assert rotary(3)[..., 0].flatten().tolist() == [0, 1, 2]  # the first frequency is one radian a position
    with pytest.raises(TypeError, match="device"):
        original(rotary, 3, 0, False, None)


@isolated
def test_megatrons_fused_helpers_are_not_compiled():
    from megatron.core import jit

    assert "torch.compile" in source(jit.__name__)
    graphs = []
    install_cpu_patches()
    torch.compile(lambda x: x + 1, backend=lambda graph, _inputs: graphs.append(graph) or graph)(torch.ones(1))
    assert not graphs


@isolated
def test_latent_attention_accepts_only_megatrons_classes_for_its_down_projections():
    for name in ("multi_latent_attention", "experimental_attention_variant.absorbed_mla"):
        assert "Unsupported linear_q_down_proj" in source(f"{TRANSFORMER}.{name}"), name
        assert "Unsupported linear_kv_down_proj" in source(f"{TRANSFORMER}.{name}"), name


def test_megatron_is_imported_for_a_cpu_without_the_compiler_and_wandb():
    script = """
import sys, torch
from postrain.compat.megatron_import import hide_unused_libraries, importing_for_a_cpu
compile = torch.compile
hide_unused_libraries()
with importing_for_a_cpu():
    import postrain.trainer.trainer
from megatron.core.transformer import TransformerConfig
TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1)
assert not {"torch._inductor.compile_fx", "wandb"} & set(sys.modules)
assert torch.compile is compile
"""
    subprocess.run([sys.executable, "-c", script], check=True)
