"""DeepSpeed's keys that have no counterpart, by reason."""


def _under(section: str, names: str) -> str:
    return " ".join(f"{section}.{name}" for name in names.split())


def _zero(names: str) -> str:
    return _under("zero_optimization", names)


def _stage3(names: str) -> str:
    return _zero(" ".join(f"{name} stage3_{name}" for name in names.split()))


_QUANTIZED = _zero(
    "zero_quantized_weights zero_quantized_gradients zero_quantized_nontrainable_weights"
)
_HALF_MASTERS = "fp16.fp16_master_weights_and_grads " + _under(
    "bf16", "bf16_master_weights_and_grads bf16_optimizer_states"
)

OFF_BY_DEFAULT = f"{_QUANTIZED} {_HALF_MASTERS} sparse_gradients".split()

UNSUPPORTED = {
    "collectives are not quantized": _QUANTIZED + " zero_optimization.zeropp_loco_param.*",
    "master weights and moments are fp32": _HALF_MASTERS,
    "gradients are dense": "sparse_gradients",
    "DeepSpeed refuses it too; use `gradient_clipping`": "optimizer.params.max_grad_norm",
    "NVIDIA Apex is not used; set train.precision": "amp.*",
    "there is no such feature": "curriculum_learning.* data_efficiency.* compression_training.* "
    "quantize_training.* progressive_layer_drop.* sparse_attention.* eigenvalue.* hybrid_engine.* "
    "weight_quantization.* expert_parallel.* zero_optimization.zenflow.*",
    "the batch is fixed, but a checkpoint resumes in any layout": "elasticity.*",
}

NOT_NEEDED = {
    "it is a comment": "_* *._* //* #* comment comments $schema",
    "the compiler plans buckets and overlap": _zero(
        "allgather_partitions allgather_bucket_size reduce_scatter reduce_bucket_size overlap_comm "
        "contiguous_gradients round_robin_gradients sub_group_size use_multi_rank_bucket_allreduce "
        "memory_efficient_linear mics_hierarchical_params_gather parameter_alignment leaf_module.*"
    )
    + " disable_allgather allgather_size graph_harvesting compile.*",
    "the compiler plans what is gathered when; see parallel.prefetch": _stage3(
        "prefetch_bucket_size max_live_parameters max_reuse_distance param_persistence_threshold "
        "model_persistence_threshold module_granularity_threshold use_all_reduce_for_fetch_params "
        "allgather_sequential"
    ),
    "`shardwright export` gathers the weights": _stage3(
        "gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save"
    ),
    "offload manages its own buffers": "aio.* "
    + _zero("cpu_offload_use_pin_memory")
    + " "
    + _under(
        "zero_optimization.offload_*",
        "pin_memory buffer_count buffer_size max_in_cpu pipeline_read pipeline_write fast_init",
    ),
    "it only tunes recompute": "activation_checkpointing.*",
    "any checkpoint resumes in any layout": "checkpoint.* nebula.* datastates.* "
    + _zero("elastic_checkpoint load_from_fp32_weights"),
    "see docs/monitoring.md": "steps_per_print wall_clock_breakdown memory_breakdown dump_state "
    "tensorboard.* wandb.* csv_monitor.* comet.* flops_profiler.* comms_logger.* timers.* "
    "log_level",
    "it concerns DeepSpeed's own workings": "zero_allow_untested_optimizer autotuning.* "
    "zero_force_ds_cpu_optimizer optimizer.legacy_fusion optimizer.params.fused fp16.auto_cast "
    "optimizer.params.foreach bf16.immediate_grad_update bf16.check_grad_overflow "
    "tensor_parallel.tp_overlap_comm tensor_parallel.tp.tp_grain_size dataloader_drop_last "
    "torch_autocast.lower_precision_safe_modules pipeline.* "
    + _zero("ignore_unused_parameters legacy_stage1 log_trace_cache_warnings"),
    "the mean gradient is the same": "prescale_gradients gradient_predivide_factor",
}
