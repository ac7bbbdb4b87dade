# Teaches SmolLM2-135M-Instruct, through low-rank adapters, to answer the made-up requests of
# orders.jsonl in a fixed form. Add data.path=FILE for your own chat records.
#
#   compile conf=examples/lora.yaml
#   shardwright run build/lora
#   shardwright export build/lora adapter --adapter
model:
  hf: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 8, alpha: 16, targets: ["*.q_proj", "*.v_proj"]}
parallel: {dp: 2}
data: {path: orders.jsonl, pack: false}
train: {steps: 12, seq_len: 80, micro_batch: 2}
optimizer: {lr: 2.0e-3}
eval: {fraction: 0.1}
