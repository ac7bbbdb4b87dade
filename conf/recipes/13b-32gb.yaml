# Fine-tune Llama 2 13B on one 32 GB GPU, such as a V100, with the optimizer on the host.
# Give it the weights and your text:
#   compile conf=13b-32gb model.weights=FOLDER data.tokenizer=FOLDER data.path=FILE
model:
  spec: llama
  args: {vocab: 32000, layers: 40, hidden: 5120, heads: 40, ffn: 13824}

cluster: {devices: 1, device: cuda, device_memory: 32GB}

memory:
  budget: 30GB        # leaves room for CUDA's context and its allocator
  recompute: auto
  offload: {optimizer: cpu}

train:
  precision: fp16     # a V100 has no bf16
  seq_len: 1024
  global_batch: 16

optimizer: {lr: 2.0e-5, schedule: cosine, warmup_ratio: 0.03}
