# A Vision Transformer learns to tell four shapes apart. Nothing is downloaded.
#
#   compile conf=examples/vit/vit.yaml
#   compile conf=examples/vit/vit.yaml parallel.tp=2 parallel.pp=2
#   shardwright run build/vit
model:
  task: custom
  module: {_target_: vit.ViT, classes: 4}
data:
  dataset: {_target_: shapes.Shapes, count: 8192}
train: {steps: 150, micro_batch: 16, global_batch: 64}
optimizer: {lr: 2.0e-3, weight_decay: 0.05, schedule: cosine, warmup_steps: 10}
eval: {fraction: 0.03, every: 50}
