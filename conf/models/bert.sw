# Megatron-LM's BERT, with norms before each part and no sentence-order head. For model.task=masked_lm.

module Block(hidden, heads, head_size, ffn, norm_eps, tanh_gelu, dropout, attention_dropout, std, out_std) {
  ln1   = LayerNorm(hidden, eps=norm_eps)
  query = Linear(hidden, heads * head_size, std=std)
  key   = Linear(hidden, heads * head_size, std=std)
  value = Linear(hidden, heads * head_size, std=std)
  proj  = Linear(heads * head_size, hidden, std=out_std)
  ln2   = LayerNorm(hidden, eps=norm_eps)
  up    = Linear(hidden, ffn, std=std)
  down  = Linear(ffn, hidden, std=out_std)

  forward(x, mask) {
    h = ln1(x)
    mixed = attention(query(h), key(h), value(h), heads=heads, mask=mask, dropout=attention_dropout)
    x = x + dropout(proj(mixed), dropout)
    return x + dropout(down(gelu(up(ln2(x)), approximate=tanh_gelu)), dropout)
  }
}

model BERT(
  vocab=257, vocab_multiple=128, layers=12, hidden=768, heads=12, head_size=hidden / heads,
  ffn=4 * hidden, context=512, norm_eps=1e-5, tanh_gelu=false, tied=true,
  dropout=0.1, attention_dropout=0.1, std=0.02,
) {
  rows    = (vocab + vocab_multiple - 1) // vocab_multiple * vocab_multiple
  out_std = std / (2 * layers) ** 0.5

  tokens = Embedding(rows, hidden, std=std)
  places = Embedding(context, hidden, std=std)
  blocks = Block(
    hidden, heads, head_size, ffn, norm_eps, tanh_gelu, dropout, attention_dropout, std, out_std,
  ) * layers
  norm      = LayerNorm(hidden, eps=norm_eps)
  dense     = Linear(hidden, hidden, std=std)
  head_norm = LayerNorm(hidden, eps=norm_eps)
  head      = Linear(hidden, rows, std=std)
  tie head.weight = tokens.weight if tied

  forward(ids, mask) {
    x = blocks(dropout(tokens(ids) + places(positions(ids)), dropout), mask)
    return head(head_norm(gelu(dense(norm(x)))))
  }
}
