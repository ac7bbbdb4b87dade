model: {module: {_target_: frozen_net.Net}}
parallel: {dp: 2, zero: 2}
train: {steps: 4, seq_len: 8, micro_batch: 1, global_batch: 4}
optimizer: {name: adamw, lr: 0.01, weight_decay: 0.1}
data: {path: tokens.bin}
