"""What postrain's patches of vLLM and its CPU platform assume of vLLM, and why they are needed."""

import importlib
import inspect
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from postrain.compat.cpu import VLLM_SWITCH, enable_vllm_platform, vllm_platform
from tests.compat import signatures
from tests.compat.probes import calls, changed_signatures, isolated, source

LAYERS = "vllm.model_executor.layers"
ENABLE = """
from postrain.compat.cpu import enable_vllm_platform
from postrain.monitor.console import reported

with reported():
    enable_vllm_platform()
"""


def preload():
    enable_vllm_platform()
    importlib.import_module("postrain.compat.cpu.vllm.worker")


@isolated
def test_vllms_functions_have_the_parameters_that_are_assumed():
    assert not (changed := changed_signatures(signatures.VLLM)), changed


@isolated
def test_vllm_still_calls_what_is_patched():
    callers = {
        "_get_standalone_cpu_model_runner_unsupported_features": "vllm.config.vllm",
        "get_supported_act_dtypes": "vllm.config.vllm",
        "_run_in_subprocess": "vllm.model_executor.models.registry",
        "init_cpu_memory_env": "vllm.v1.worker.cpu_worker",
        "init_nvfp4_linear_kernel": f"{LAYERS}.quantization.modelopt",
        "cpu_linear": f"{LAYERS}.utils",
        "_apply_head": f"{LAYERS}.logits_processor",
        "record_logical_topk_ready": f"{LAYERS}.mla",
        "register_cpu_gdn_attention_ops": f"{LAYERS}.mamba.gdn.qwen_gdn_linear_attn",
        "cpu_gdn_attention_core": f"{LAYERS}.mamba.gdn.qwen_gdn_linear_attn",
        "DeepseekV32IndexerCache": "vllm.model_executor.models.deepseek_v2",
        "SparseAttnIndexer": "vllm.model_executor.models.deepseek_v2",
        "per_token_group_quant_fp8": "vllm.model_executor.models.deepseek_v2",
    }
    for function, module in callers.items():
        assert calls(module, function), (module, function)
    for oracle in ("nvfp4", "unquantized"):
        assert calls(f"{LAYERS}.fused_moe.oracle.{oracle}", "backend_to_kernel_cls"), oracle


@isolated
def test_the_runner_and_the_plain_product_are_imported_late_enough_to_be_the_patched_ones():
    assert "standalone_model_runner import" in source("vllm.v1.worker.cpu_worker:CPUWorker")
    assert "import dispatch_cpu_unquantized_gemm" in source(f"{LAYERS}.linear:UnquantizedLinearMethod")


@isolated
def test_vllm_finds_the_platform_and_can_build_each_class_that_it_names():
    from vllm.platforms import current_platform
    from vllm.utils.import_utils import resolve_obj_by_qualname

    from postrain.compat.cpu.vllm import experts, linear, platform, sparse_attention

    assert type(current_platform) is platform.TorchCpuPlatform
    classes = [experts.GroupedExperts, linear.PackedLinearKernel, sparse_attention.IndexerCache]
    classes.append(resolve_obj_by_qualname(current_platform.get_punica_wrapper()))
    for latent in (False, True):
        backend = resolve_obj_by_qualname(current_platform.get_attn_backend_cls(None, SimpleNamespace(use_mla=latent)))
        assert backend.is_mla() == latent
        classes += [backend, backend.get_impl_cls(), backend.get_builder_cls()]
    assert not (unfinished := list(filter(inspect.isabstract, classes))), unfinished


def test_other_programs_keep_vllms_own_platform(monkeypatch):
    monkeypatch.delenv(VLLM_SWITCH, raising=False)
    assert vllm_platform() is None


def test_an_installation_with_an_old_entry_point_is_told_to_reinstall(tmp_path):
    (metadata := tmp_path / "postrain-0.1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: postrain\nVersion: 0.1.0\n")
    (metadata / "entry_points.txt").write_text("[vllm.platform_plugins]\npostrain = postrain.cpu:vllm_platform\n")
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}"}
    result = subprocess.run([sys.executable, "-c", ENABLE], env=environment, capture_output=True, text=True)
    (message,) = (result.stdout + result.stderr).splitlines()
    assert result.returncode == 1
    assert "Reinstall" in message


@isolated
def test_the_wheel_lacks_the_cpu_runners_operations_and_passes_on_their_arguments_in_order():
    from vllm import _cpu_ops

    from postrain.compat.cpu.vllm import runner_ops

    names = [name for name in vars(runner_ops) if name.endswith("_cpu")]
    assert {f"vllm._cpu_ops:{name}" for name in names} == {name for name in signatures.VLLM if "_cpu_ops" in name}
    assert not any(hasattr(torch.ops._C, name) for name in [*names, "init_cpu_memory_env"])
    runner_ops.install()
    for name in names:
        arguments = tuple(inspect.signature(getattr(_cpu_ops, name)).parameters)
        inspect.signature(getattr(torch.ops._C, name)).bind(*arguments)
        setattr(torch.ops._C, name, operation := MagicMock())
        getattr(_cpu_ops, name)(*arguments)
        operation.assert_called_once_with(*arguments)


@isolated
def test_vllm_refuses_float32_and_routed_experts_on_a_cpu():
    from vllm.config import VllmConfig
    from vllm.model_executor.layers.quantization.modelopt import ModelOptNvFp4Config
    from vllm.platforms import current_platform

    config = MagicMock()
    config.parallel_config.configure_mock(decode_context_parallel_size=1, prefill_context_parallel_size=1)
    assert "routed-expert auxiliary outputs" in VllmConfig._get_standalone_cpu_model_runner_unsupported_features(config)
    assert torch.float32 not in ModelOptNvFp4Config.get_supported_act_dtypes(None)
    current_platform.pre_register_and_update()
    assert not VllmConfig._get_standalone_cpu_model_runner_unsupported_features(config)
    assert torch.float32 in ModelOptNvFp4Config.get_supported_act_dtypes(None)


@isolated
def test_the_cpu_platform_takes_chunked_prefill_and_prefix_caching_from_latent_attention():
    checks = source("vllm.platforms.cpu:CpuPlatform.check_and_update_config")
    assert "enable_chunked_prefill = False" in checks
    assert "enable_prefix_caching = False" in checks


@isolated
def test_the_cpu_worker_disables_set_num_threads_and_refuses_to_discard_its_cache():
    from vllm.v1.worker.cpu_worker import CPUWorker

    assert "torch.set_num_threads = " in inspect.getsource(CPUWorker.init_device)
    with pytest.raises(RuntimeError, match="not supported on CPU"):
        CPUWorker.discard(None, ("kv_cache",))


@isolated
def test_the_cpu_runner_does_not_record_routes():
    assert not calls("vllm.v1.worker.cpu.standalone_model_runner", "get_aux_output_connector")
    assert calls("vllm.v1.worker.gpu.model_runner", "get_aux_output_connector")


@isolated
def test_only_the_first_rank_would_store_routes():
    from vllm.distributed.aux_output_connector import worker

    from postrain.compat.vllm import record_routes_on_every_rank

    def stores_routes():
        connector = MagicMock(_buffer=None)
        connector._capturer.configure_mock(shape_per_token=(1, 1), output_dtype_name="uint8")
        worker.AuxOutputWorkerConnector.initialize_output_storage(connector, None)
        return connector._buffer is not None

    assert source(worker.__name__).count("get_tp_group()") == 1  # any other use would be misled too
    worker.BlockObjectStore = worker.BackgroundBlockObjectStore = worker.RoutedExpertsBuffer = MagicMock()
    worker.retained_objects = lambda *_: (1, 1)
    worker.get_tp_group = lambda: SimpleNamespace(is_first_rank=False)
    assert not stores_routes()
    record_routes_on_every_rank()
    assert stores_routes()


@isolated
def test_with_tp_and_dp_vllm_would_split_the_experts_tokens_which_its_lora_refuses():
    from vllm.config import ParallelConfig

    from postrain.compat.vllm import keep_tokens_whole_for_experts

    parallel = object.__new__(ParallelConfig)
    vars(parallel).update(tensor_parallel_size=2, data_parallel_size=2, enable_expert_parallel=True)
    parallel.all2all_backend = "allgather_reducescatter"
    assert parallel.use_sequence_parallel_moe
    assert "assert not moe_config.moe_parallel_config.is_sequence_parallel" in source("vllm.lora.layers.fused_moe")
    keep_tokens_whole_for_experts()
    assert not parallel.use_sequence_parallel_moe


@isolated
def test_the_cpu_lacks_the_collectives_that_carry_tokens_and_their_lora_slots_to_the_experts():
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    for collective in (CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv):
        with pytest.raises(NotImplementedError):
            collective(None, None)
    dispatch = source(f"{LAYERS}.fused_moe.prepare_finalize.naive_dp_ep")
    assert "punica_wrapper.token_mapping_meta.token_lora_mapping[" in dispatch
    assert "lora_ctx.local_token_lora_mapping = " in dispatch


@isolated
def test_vllms_norm_rounds_the_residual_to_the_models_type():
    from vllm.model_executor.layers.layernorm import RMSNorm

    from postrain.compat.cpu.vllm import residual

    def new_residual():
        weight = torch.ones(1, dtype=torch.bfloat16)
        norm = SimpleNamespace(weight=weight, pass_weight_add=True, variance_epsilon=0.0, variance_size_override=None)
        return RMSNorm.forward_native(norm, weight.clone(), torch.tensor([256.0]))[1].item()

    assert new_residual() == 256  # bfloat16 has no 257
    residual.install()
    assert new_residual() == 257


@isolated
def test_the_indexer_is_built_with_an_fp8_cache_and_with_its_buffer_last():
    indexer = " ".join(source("vllm.model_executor.models.deepseek_v2:Indexer.__init__").split())
    assert "dtype=torch.uint8" in indexer
    assert "SparseAttnIndexer( self.k_cache, self.quant_block_size, self.scale_fmt, self.topk_tokens," in indexer
    assert "self.max_total_seq_len, self.topk_indices_buffer, )" in indexer


@isolated
def test_the_lora_manager_keeps_adapters_where_the_sampler_puts_them():
    assert "self._adapter_manager = " in source("vllm.lora.worker_manager:LRUCacheWorkerLoRAManager")
    assert "self._registered_adapters[lora_id]" in source("vllm.lora.model_manager:LoRAModelManager.activate_adapter")
