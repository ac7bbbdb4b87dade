# Goes on with BERT's pretraining, on the built-in text. Add data.path=FILE for your own.
#
#   compile conf=examples/bert.yaml
model:
  hf: google-bert/bert-base-uncased
  task: masked_lm
parallel: {tp: 2, pp: 2}
train: {steps: 10, seq_len: 64, micro_batch: 2, global_batch: 4}
optimizer: {lr: 3.0e-5, weight_decay: 0.01}
eval: {fraction: 0.05, every: 10, batches: 4}
