"""Megatron-LM's flags that have no counterpart, by reason, without their leading `--`."""

UNSUPPORTED = {
    "the shipped model's experts, if it has any, have no such option": "moe-* expert-* topk",
    "Muon has no such option": "muon-*",
    "the shipped model has no such option": "qk-layernorm qk-l2-norm multi-latent-attention "
    "*-lora-rank qk-head-dim qk-pos-emb-head-dim v-head-dim mtp-* window-size use-rope-scaling "
    "rope-scaling-factor rotary-seq-len-interpolation-factor rotary-scaling-factor no-rope-freq "
    "apply-residual-connection-post-layernorm init-method-xavier-uniform quick-geglu hybrid-* "
    "embedding-init-method-std no-position-embedding spec encoder-* decoder-seq-length "
    "decoder-num-layers fp32-residual-connection vocab-extra-ids relative-attention-*",
    "precision is fp32, bf16 or fp16": "fp8-* fp4-* first-last-layers-bf16",
    "master weights and moments are fp32": "use-precision-aware-optimizer main-*-dtype "
    "exp-avg*-dtype",
    "the batch has one size throughout": "rampup-batch-size step-batch-size-schedule",
    "weight decay is constant": "start-weight-decay end-weight-decay",
    "see `lr_scale` in optimizer.groups": "decoupled-lr decoupled-min-lr",
    "every token counts in the loss": "eod-mask-loss",
    "there is no test set": "test-data-path",
    "Megatron-LM's checkpoints are not read; see model.weights": "load pretrained-checkpoint "
    "finetune",
    "the file that it names is not read": "yaml-cfg data-args-path per-split-data-args-path "
    "use-checkpoint-args",
    "import that file on its own": "deepspeed deepspeed_config deepspeed-config",
    "the schedule counts steps": "train-tokens lr-decay-tokens lr-warmup-tokens",
}

NOT_NEEDED = {
    "the compiler picks the kernels": "use-flash-attn* attention-backend transformer-impl "
    "use-mcore-models use-legacy-models no-*-fusion *-fusion cross-entropy-fusion-impl "
    "no-persist-layer-norm attention-softmax-in-fp32 *query-key-layer-scaling use-fused-* "
    "*cuda-graph* fp16-lm-cross-entropy te-rng-tracker",
    "the compiler plans buckets and overlap": "overlap-* no-overlap-* tp-comm-* ddp-* DDP-impl "
    "no-async-tensor-model-parallel-allreduce no-align-* no-scatter-gather-tensors-in-pipeline "
    "use-ring-exchange-p2p *contiguous-buffers-in-* defer-embedding-wgrad-compute cp-comm-type "
    "wgrad-deferral-limit use-tp-pp-dp-mapping no-pipeline-parallel "
    "hierarchical-context-parallel-sizes",
    "the compiler balances the stages; a strategy can place the cuts": "decoder-first-pipeline-* "
    "decoder-last-pipeline-* account-for-*-in-pipeline-split pipeline-model-parallel-layout "
    "standalone-embedding-stage pipeline-model-parallel-split-rank",
    "it only tunes recompute": "distribute-saved-activations deepspeed-activation-checkpointing",
    "with fresh weights it is the same model": "apply-layernorm-1p rotary-interleaved",
    "the loss is always the mean over the step's tokens": "calculate-per-token-loss",
    "the data is tokenised already": "tokenizer-* vocab-file merge-file tiktoken-* "
    "legacy-tokenizer trust-remote-code",
    "data is memory-mapped, with no workers or cached index": "data-impl data-cache-path "
    "num-workers dataloader-type no-mmap-bin-files mmap-warmup num-dataset-builder-threads "
    "no-create-attention-mask-in-dataloader",
    "checkpoints have one format, and resume in any layout": "ckpt-* dist-ckpt-* use-dist-ckpt "
    "auto-detect-ckpt-format async-save no-ckpt-* no-load-* no-save-* non-persistent-* "
    "override-opt*-scheduler override-lr-scheduler use-checkpoint-*-scheduler",
    "see docs/monitoring.md": "log-* no-log-* tensorboard-* wandb-* timing-* profile* "
    "use-pytorch-profiler no-one-logger one-logger-* record-memory-history memory-snapshot-path "
    "logging-level no-barrier-with-level-1-timing",
    "see docs/failures.md": "distributed-timeout-* exit-signal-handler no-check-for-nan-* "
    "check-for-* rerun-mode",
    "it concerns Megatron-LM's own workings": "distributed-backend manual-gc* local[-_]rank "
    "empty-unused-memory-level use-cpu-initialization lazy-mpu-init init-model-with-meta-device "
    "deterministic-mode enable-experimental disable-gloo-process-groups",
}
