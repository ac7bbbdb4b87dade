# Fine-tune Llama 3 70B on one 80 GB GPU, with the weights and the optimizer on NVMe.
# Give it the weights, your text and a folder on that disk:
#   compile conf=70b-nvme model.weights=FOLDER data.tokenizer=FOLDER data.path=FILE \
#     memory.offload.path=FOLDER
model:
  spec: llama
  args: {vocab: 128256, layers: 80, hidden: 8192, heads: 64, kv_heads: 8, ffn: 28672, rope_theta: 500000}

cluster: {devices: 1, device: cuda, device_memory: 80GB}

memory:
  budget: 70GB        # leaves room for CUDA's context and its allocator
  recompute: auto
  offload: {optimizer: nvme, params: nvme, path: "${oc.env:PWD}/offload"}

train:
  precision: bf16
  seq_len: 4096
  micro_batch: 4      # every micro-batch moves the whole model, so they are few and large
  global_batch: 4

optimizer: {lr: 1.0e-5, schedule: cosine, warmup_ratio: 0.03}
