# Fine-tunes SmolLM2-135M-Instruct on the built-in text. Add data.path=FILE for your own.
#
#   compile conf=examples/smollm2.yaml
#   compile conf=examples/smollm2.yaml parallel.dp=1 parallel.pp=1 parallel.zero=0 parallel.tp=3
model:
  hf: HuggingFaceTB/SmolLM2-135M-Instruct
parallel: {dp: 2, pp: 2, zero: 3}
memory: {recompute: full}
train: {steps: 20, seq_len: 128, global_batch: 4}
optimizer: {lr: 5.0e-5, weight_decay: 0.01}
