module Block(hidden, heads) {
  ln1  = LayerNorm(hidden)
  qkv  = Linear(hidden, 3 * hidden)
  proj = Linear(hidden, hidden)
  ln2  = LayerNorm(hidden)
  up   = Linear(hidden, 4 * hidden)
  down = Linear(4 * hidden, hidden)

  forward(x) {
    q, k, v = chunk(qkv(ln1(x)), 3)
    x = x + proj(attention(q, k, v, heads=heads, causal=true))
    return x + down(gelu(up(ln2(x))))
  }
}

model GPT(vocab, layers=12, hidden=768, heads=12, context=2048) {
  tokens = Embedding(vocab, hidden)
  places = Embedding(context, hidden)
  blocks = Block(hidden, heads) * layers      # called in turn
  norm   = LayerNorm(hidden)
  head   = Linear(hidden, vocab, bias=false)
  tie head.weight = tokens.weight

  forward(ids) {
    return head(norm(blocks(tokens(ids) + places(positions(ids)))))
  }
}

strategy {
  mesh dp=2, pp=2, tp=2
  split blocks.*.{qkv, up} by column over tp
  split blocks.*.{proj, down} by row over tp
  cut before blocks.1
  schedule 1f1b
  shard * over dp zero 2
  recompute blocks.{0..1}
  offload optimizer to cpu
}
