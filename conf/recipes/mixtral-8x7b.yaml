# Mixtral 8x7B on 64 H100s. Each GPU of a node holds one expert of each of its layers.
defaults:
  - cluster: dgx-h100

model:
  spec: mixtral
  args: {
    vocab: 32000, layers: 32, hidden: 4096, heads: 32, kv_heads: 8, ffn: 14336, experts: 8, top_k: 2
  }

cluster: {devices: 64}
parallel: {pp: 4, dp: 16, ep: 8, zero: 1}
memory: {recompute: auto}

train:
  precision: bf16
  seq_len: 4096
  micro_batch: 1
  global_batch: 1024
  balance_loss: 1.0e-2
  steps: 100000

optimizer: {lr: 1.0e-4, min_lr: 1.0e-5, warmup_steps: 500, schedule: cosine, weight_decay: 0.1}
