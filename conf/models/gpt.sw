# GPT-2's architecture: learned positions, LayerNorm before each branch, a tied head.

module Block(hidden, heads, dropout) {
  ln1  = LayerNorm(hidden)
  qkv  = Linear(hidden, 3 * hidden)
  proj = Linear(hidden, hidden)
  ln2  = LayerNorm(hidden)
  up   = Linear(hidden, 4 * hidden)
  down = Linear(4 * hidden, hidden)

  forward(x) {
    q, k, v = chunk(qkv(ln1(x)), 3)
    mixed = attention(q, k, v, heads=heads, causal=true, dropout=dropout)
    x = x + dropout(proj(mixed), dropout)
    return x + dropout(down(gelu(up(ln2(x)))), dropout)
  }
}

model GPT(vocab=256, layers=12, hidden=768, heads=12, context=2048, dropout=0) {
  require heads > 0 and hidden % heads == 0, "`heads` must divide `hidden`"

  tokens = Embedding(vocab, hidden)
  places = Embedding(context, hidden)
  blocks = Block(hidden, heads, dropout) * layers
  norm   = LayerNorm(hidden)
  head   = Linear(hidden, vocab, bias=false)
  tie head.weight = tokens.weight

  forward(ids) {
    x = tokens(ids) + places(positions(ids))    # at most `context` positions
    return head(norm(blocks(dropout(x, dropout))))
  }
}
