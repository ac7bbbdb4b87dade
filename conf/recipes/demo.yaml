# A small GPT that learns the built-in text, byte by byte, on 8 ranks. It needs no download.
model:
  spec: gpt
  args:
    vocab: 256
    layers: 4
    hidden: 64
    heads: 4
    context: ${train.seq_len}

parallel:
  dp: 2
  tp: 2
  pp: 2

train:
  steps: 40
  seq_len: 64
  micro_batch: 4

optimizer:
  lr: 2.0e-3
  warmup_steps: 5
