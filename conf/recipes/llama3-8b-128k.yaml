# Llama 3 8B at 128k tokens on 64 H100s. The eight GPUs of a node share each sequence.
defaults:
  - cluster: dgx-h100

model:
  spec: llama
  args: {
    vocab: 128256, layers: 32, hidden: 4096, heads: 32, kv_heads: 8, ffn: 14336, rope_theta: 500000
  }

cluster: {devices: 64}
parallel: {dp: 8, cp: 8, zero: 3}
memory: {recompute: selective}

train:
  precision: bf16
  seq_len: 131072
  micro_batch: 1
  global_batch: 32
  steps: 1000

optimizer: {lr: 3.0e-5, min_lr: 3.0e-6, warmup_steps: 100, schedule: cosine, weight_decay: 0.1}
