"""The parameters of each function of a dependency that postrain replaces, overrides, or calls although it is private.

When one changes, read the dependency's new code and the patch before you change its line here.
"""

RAY = {
    "ray._private.utils:get_num_cpus": "override_docker_cpu_warning truncate",
    "ray._private.utils:set_kill_on_parent_death_linux": "",
    "ray._private.utils:set_sigterm_handler": "sigterm_handler",
    "ray._private.node:Node": (
        "ray_params head shutdown_at_exit spawn_reaper connect_only default_worker ray_init_cluster"
    ),
    "ray._private.node:Node.start_api_server": "self include_dashboard raise_on_failure gcs_is_passive",
    "ray._private.node:Node.kill_all_processes": "self check_alive allow_graceful wait",
    "ray._private.node:Node.start_monitor": "self",
    "ray._private.node:Node.start_log_monitor": "self",
    "ray._private.node:Node.live_processes": "self",
    "ray.experimental.internal_kv:_internal_kv_put": "key value overwrite namespace",
    "ray.experimental.internal_kv:internal_kv_get_gcs_client": "",
}

_SOURCES = "hydra._internal.core_plugins"
HYDRA = {
    "hydra._internal.utils:get_args_parser": "",
    "hydra._internal.sources_registry:SourcesRegistry.resolve": "self scheme",
    f"{_SOURCES}.file_config_source:FileConfigSource.load_config": "self config_path",
    f"{_SOURCES}.importlib_resources_config_source:ImportlibResourcesConfigSource.load_config": "self config_path",
}

_TRANSFORMER = "megatron.core.transformer"
_ROTARY = "megatron.core.models.common.embeddings:RotaryEmbedding"
_DSA = f"{_TRANSFORMER}.experimental_attention_variant"
MEGATRON = {
    f"{_DSA}.dsa:DSAIndexer._apply_rope": "self x rotary_pos_emb mscale cu_seqlens cp_group",
    f"{_DSA}.dsa:DSAIndexer._project_indexer_weights": "self x",
    f"{_DSA}.dsa:DSAttention.forward": (
        "self query key value attention_mask x qr position_ids attn_mask_type attention_bias packed_seq_params "
        "up_v_weight"
    ),
    f"{_DSA}.dsa:_unfused_absorbed_dsa_fn": (
        "query key topk_indices softmax_scale v_channels mask varlen_starts varlen_ends key_positions"
    ),
    f"{_DSA}.ops.tilelang_dsa:SparseMLA.forward": "ctx q kv indices scaling",
    f"{_TRANSFORMER}.moe.router_replay:RouterReplay.get_replay_topk": (
        "self scores topk num_groups group_topk default_compute_topk"
    ),
    f"{_TRANSFORMER}.moe.token_dispatcher:maybe_move_tensor_to_cpu": "tensor as_numpy record_stream",
    f"{_TRANSFORMER}.moe.token_dispatcher:permute": (
        "tokens routing_map probs num_out_tokens fused drop_and_pad tokens_per_expert align_size "
        "return_batch_invariant_inverse_map"
    ),
    f"{_TRANSFORMER}.moe.token_dispatcher:unpermute": (
        "permuted_tokens sorted_indices restore_shape probs routing_map fused drop_and_pad pad_offsets "
        "batch_invariant_inverse_map ep_invariant_combine"
    ),
    f"{_TRANSFORMER}.moe.router:router_gating_linear": "inp weight bias router_dtype",
    f"{_ROTARY}._get_cached_emb": "self max_seq_len offset packed_seq cp_group",
    f"{_ROTARY}._get_emb_and_scale": "self max_seq_len offset",
    "torch.cuda:current_device": "",
    "torch.cuda:current_stream": "device",
    "torch.cuda:synchronize": "device",
    "torch.cuda:is_current_stream_capturing": "",
    "torch.cuda:get_rng_state": "device",
    "torch.cuda.random:get_rng_state": "device",
    "torch.cuda:Stream.record_event": "self event",
    "torch.cuda:Stream.wait_stream": "self stream",
    "torch.cuda:Stream.synchronize": "self",
}

_LAYERS = "vllm.model_executor.layers"
_DEEPSEEK = "vllm.model_executor.models.deepseek_v2"
_PLATFORM = "vllm.platforms.cpu:CpuPlatform"
_WORKER = "vllm.v1.worker.cpu_worker:CPUWorker"
_RUNNER = "vllm.v1.worker.cpu.standalone_model_runner:StandaloneCPUModelRunner"
_ROUTES = "vllm.distributed.aux_output_connector.worker"
_ATTENTION = "vllm.v1.attention.backend"
_EXPERTS = f"{_LAYERS}.fused_moe.experts.cpu_moe:CPUUnquantizedExperts"
_NVFP4_KERNEL = "vllm.model_executor.kernels.linear:EmulationNvFp4LinearKernel"
_PUNICA = "vllm.lora.punica_wrapper.punica_cpu:PunicaWrapperCPU"
_COMMUNICATOR = "vllm.distributed.device_communicators.cpu_communicator:CpuCommunicator"
VLLM = {
    # The platform and the workers.
    f"{_PLATFORM}.get_cpu_architecture": "",
    f"{_PLATFORM}.import_kernels": "",
    f"{_PLATFORM}.get_attn_backend_cls": "selected_backend attn_selector_config num_heads",
    f"{_PLATFORM}.get_punica_wrapper": "",
    f"{_PLATFORM}.get_device_communicator_cls": "",
    f"{_PLATFORM}.check_and_update_config": "vllm_config",
    f"{_PLATFORM}.pre_register_and_update": "parser",
    "vllm.config:VllmConfig._get_standalone_cpu_model_runner_unsupported_features": "self",
    f"{_LAYERS}.quantization.modelopt:ModelOptNvFp4Config.get_supported_act_dtypes": "self",
    f"{_LAYERS}.quantization.modelopt:ModelOptMixedPrecisionConfig.get_supported_act_dtypes": "self",
    "vllm.model_executor.models.registry:_run_in_subprocess": "fn",
    f"{_WORKER}.init_device": "self",
    f"{_WORKER}.load_model": "self load_dummy_weights",
    f"{_WORKER}.discard": "self tags",
    f"{_WORKER}.wake_up": "self tags",
    "vllm.v1.worker.gpu_worker:Worker.determine_available_memory": "self",
    "vllm.v1.worker.gpu_worker:Worker._maybe_get_memory_pool_context": "self tag",
    # Data parallelism.
    f"{_COMMUNICATOR}.all_gatherv": "self input_ dim sizes",
    f"{_COMMUNICATOR}.reduce_scatterv": "self input_ dim sizes",
    # Routed experts' records.
    f"{_RUNNER}.initialize_kv_cache": "self kv_cache_config is_profiling kv_cache_allocation_context",
    f"{_RUNNER}.update_requests": "self scheduler_output",
    f"{_RUNNER}.sample_tokens": "self grammar_output",
    f"{_ROUTES}:get_tp_group": "",
    f"{_ROUTES}:get_aux_output_connector": "model vllm_config",
    f"{_ROUTES}:AuxOutputWorkerConnector.initialize_output_storage": "self kv_cache_config",
    f"{_ROUTES}:AuxOutputWorkerConnector.begin_step": "self metadata",
    f"{_ROUTES}:AuxOutputWorkerConnector.prepare_output": "self input_batch",
    f"{_ROUTES}:PendingAuxOutput.enqueue_cpu_copy": "self num_sampled num_rejected",
    f"{_ROUTES}:PendingAuxOutput.process_output": "self",
    # Dense layers and norms.
    f"{_LAYERS}.quantization.modelopt:init_nvfp4_linear_kernel": "use_a16 act_dtype",
    f"{_LAYERS}.utils:dispatch_cpu_unquantized_gemm": "layer remove_weight",
    "vllm.lora.layers.base_linear:BaseLinearLayerWithLoRA._apply_sync": "self x bias",
    f"{_LAYERS}.fused_moe.router.gate_linear:GateLinear.forward": "self x",
    f"{_LAYERS}.fused_moe.router.gate_linear:GateLinear._return": "self output",
    f"{_LAYERS}.logits_processor:LogitsProcessor._apply_head": "self lm_head hidden_states embedding_bias",
    f"{_LAYERS}.rotary_embedding.base:RotaryEmbedding.forward_native": "self positions query key",
    f"{_LAYERS}.rotary_embedding.base:RotaryEmbeddingBase._match_cos_sin_cache_dtype": "self query",
    "vllm.v1.worker.cpu.logprob:compute_token_logprobs": "logits token_ids",
    "vllm.v1.worker.cpu.logprob:_compute_token_ranks": "logits token_ids",
    f"{_LAYERS}.layernorm:RMSNorm.forward_native": "self x residual",
    f"{_LAYERS}.layernorm:GemmaRMSNorm.forward_native": "self x residual",
    f"{_NVFP4_KERNEL}.process_weights_after_loading": "self layer",
    f"{_NVFP4_KERNEL}.apply_weights": "self layer x bias",
    f"{_PUNICA}.update_metadata": "self mapping lora_index_to_id max_loras vocab_size kwargs",
    f"{_PUNICA}.add_lora_linear": "self y x lora_a_stacked lora_b_stacked scale output_slices buffer kwargs",
    # Experts.
    f"{_LAYERS}.fused_moe.oracle.unquantized:backend_to_kernel_cls": "backend",
    f"{_LAYERS}.fused_moe.oracle.nvfp4:backend_to_kernel_cls": "backend",
    f"{_EXPERTS}.is_supported_config": "cls moe_config weight_key activation_key activation_format",
    f"{_EXPERTS}.process_weights_after_loading": "self layer",
    f"{_EXPERTS}.apply": (
        "self output hidden_states w1 w2 topk_weights topk_ids activation global_num_experts expert_map a1q_scale "
        "a2_scale workspace13 workspace2 expert_tokens_meta apply_router_weight_on_input"
    ),
    # Attention.
    f"{_ATTENTION}:AttentionMetadataBuilder.build": "self common_prefix_len common_attn_metadata fast_build",
    f"{_ATTENTION}:AttentionImpl.__init__": (
        "self num_heads head_size scale num_kv_heads alibi_slopes sliding_window kv_cache_dtype logits_soft_cap "
        "attn_type kv_sharing_target_layer_name"
    ),
    f"{_ATTENTION}:AttentionImpl.forward": (
        "self layer query key value kv_cache attn_metadata output output_scale output_block_scale"
    ),
    f"{_ATTENTION}:MLAAttentionImpl.forward_mqa": "self q kv_c_and_k_pe_cache attn_metadata layer",
    f"{_ATTENTION}:AttentionBackend.get_supported_kernel_block_sizes": "kv_cache_spec",
    f"{_ATTENTION}:AttentionBackend.supported_kv_cache_layouts": "",
    f"{_ATTENTION}:AttentionBackend.is_mla": "",
    f"{_ATTENTION}:AttentionBackend.is_sparse": "",
    f"{_DEEPSEEK}:DeepseekV32IndexerCache": "head_dim dtype prefix cache_config",
    f"{_DEEPSEEK}:DeepseekV32IndexerCache.get_attn_backend": "self",
    f"{_DEEPSEEK}:SparseAttnIndexer": (
        "k_cache quant_block_size scale_fmt topk_tokens head_dim max_model_len max_total_seq_len topk_indices_buffer "
        "skip_k_cache_insert use_fp4_cache compress_ratio candidate_blocks candidate_block_size candidate_write "
        "cache_layout skip_topk_buffer_clear"
    ),
    f"{_DEEPSEEK}:SparseAttnIndexer.forward_native": "self hidden_states q_quant k weights",
    f"{_DEEPSEEK}:per_token_group_quant_fp8": (
        "x group_size eps dtype column_major_scales tma_aligned_scales out_q use_ue8m0"
    ),
    f"{_LAYERS}.mamba.ops.cpu.gdn_attention:register_cpu_gdn_attention_ops": "",
    f"{_LAYERS}.mamba.ops.cpu.gdn_attention:cpu_gdn_attention_core": "mixed_qkv b a core_attn_out layer_name",
    # The CPU runner's C++ operations, to which these functions pass their arguments in order.
    "vllm._cpu_ops:gather_block_table_cpu": "block_table output idx_mapping num_blocks num_reqs_padded",
    "vllm._cpu_ops:compute_slot_mapping_cpu": (
        "block_table slot_mapping idx_mapping query_start_loc positions block_size mapping_enabled pad_slot_id"
    ),
    "vllm._cpu_ops:prepare_prefill_inputs_cpu": (
        "input_ids next_prefill_tokens idx_mapping query_start_loc all_token_ids prefill_len num_computed_tokens"
    ),
    "vllm._cpu_ops:prepare_pos_seq_lens_cpu": "idx_mapping query_start_loc num_computed_tokens pos seq_lens",
    "vllm._cpu_ops:combine_sampled_and_draft_tokens_cpu": (
        "input_ids idx_mapping last_sampled_tokens query_start_loc seq_lens prefill_len draft_tokens cu_num_logits "
        "num_logits num_new_sampled_tokens"
    ),
    "vllm._cpu_ops:get_prompt_logprobs_token_ids_cpu": (
        "num_tokens query_start_loc idx_mapping num_computed_tokens all_token_ids"
    ),
    "vllm._cpu_ops:post_update_cpu": (
        "idx_mapping num_computed_tokens last_sampled_tokens output_bin_counts sampled_tokens num_sampled "
        "num_rejected query_start_loc all_token_ids total_len"
    ),
    "vllm._cpu_ops:gumbel_sample_cpu": (
        "logits expanded_idx_mapping temperature seeds positions apply_temperature is_drafting use_fp64"
    ),
}

# Patched names that are no function, so that a test of their own stands in for a signature.
VALUES = {
    "ray._private.ray_constants.ENABLE_RAY_CLUSTER",
    f"{_TRANSFORMER}.multi_latent_attention.QuantizedTensor",
    f"{_TRANSFORMER}.moe.moe_utils.te_general_gemm",
    "megatron.core.pipeline_parallel.schedules.torch",
    "megatron.core.ssm.gated_delta_net.common.HAVE_FLA",
    "megatron.core.ssm.gated_delta_net.common.l2norm",
    "megatron.core.ssm.gated_delta_net.gdn.causal_conv1d",
    "megatron.core.ssm.gated_delta_net.gdn.chunk_gated_delta_rule",
    "torch._dynamo.config.disable",
    "torch.compile",
    "torch.distributed.distributed_c10d.ProcessGroupGloo",
    "torch.set_num_threads",
    "torch.storage._load_from_bytes",
    "vllm.config.ParallelConfig.use_sequence_parallel_moe",
}
