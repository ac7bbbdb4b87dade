module Gated(width) {
  up   = Linear(width, 24)
  down = Linear(12, width)

  forward(x) {
    gate, value = chunk(up(x), 2)
    return x + down(silu(gate) * value)
  }
}

model Tiny(vocab=7, width=4) {
  tokens = Embedding(vocab, width)
  layers = Gated(width) * 2
  head   = Linear(width, vocab, bias=false)
  tie head.weight = tokens.weight

  forward(ids) {
    return head(layers(tokens(ids)))
  }
}

strategy {
  mesh dp=2, tp=2, pp=2
  shard * over dp zero 3
  recompute layers.0
}
