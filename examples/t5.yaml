# Trains T5 to fill in the spans that are hidden from the built-in text. Add data.path=FILE for your
# own text, or for records with a `source` and a `target`.
#
#   compile conf=examples/t5.yaml
model:
  hf: google-t5/t5-small
  task: seq2seq
parallel: {tp: 2, pp: 2}
train: {steps: 10, seq_len: 64, decoder_seq_len: 16, micro_batch: 2, global_batch: 4}
optimizer: {lr: 3.0e-4}
eval: {fraction: 0.05, every: 10, batches: 4}
