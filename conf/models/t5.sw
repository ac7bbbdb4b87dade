# Megatron-LM's T5, with learned positions and one embedding for both sides. For model.task=seq2seq.

module Attention(hidden, heads, head_size, causal, dropout, std, out_std) {
  query = Linear(hidden, heads * head_size, std=std)
  key   = Linear(hidden, heads * head_size, std=std)
  value = Linear(hidden, heads * head_size, std=std)
  proj  = Linear(heads * head_size, hidden, std=out_std)

  # The decoder's padding comes last, so a causal attention does not see it.
  forward(x, seen, mask) {
    return proj(attention(
      query(x), key(seen), value(seen),
      heads=heads, causal=causal, mask=none if causal else mask, dropout=dropout,
    ))
  }
}

module MLP(hidden, ffn, tanh_gelu, std, out_std) {
  up   = Linear(hidden, ffn, std=std)
  down = Linear(ffn, hidden, std=out_std)

  forward(x) {
    return down(gelu(up(x), approximate=tanh_gelu))
  }
}

module EncoderBlock(hidden, attn, mlp, norm_eps, dropout) {
  ln1 = LayerNorm(hidden, eps=norm_eps)
  ln2 = LayerNorm(hidden, eps=norm_eps)

  forward(x, mask) {
    h = ln1(x)
    x = x + dropout(attn(h, h, mask), dropout)
    return x + dropout(mlp(ln2(x)), dropout)
  }
}

module DecoderBlock(hidden, attn, cross, mlp, norm_eps, dropout) {
  ln1 = LayerNorm(hidden, eps=norm_eps)
  ln2 = LayerNorm(hidden, eps=norm_eps)
  ln3 = LayerNorm(hidden, eps=norm_eps)

  forward(x, encoded, mask) {
    h = ln1(x)
    x = x + dropout(attn(h, h, mask), dropout)
    x = x + dropout(cross(ln2(x), encoded, mask), dropout)
    return x + dropout(mlp(ln3(x)), dropout)
  }
}

model T5(
  vocab=357, vocab_multiple=128, layers=12, decoder_layers=layers, hidden=768, heads=12,
  head_size=hidden / heads, ffn=4 * hidden, context=512, norm_eps=1e-5, tanh_gelu=false, tied=true,
  dropout=0.1, attention_dropout=0.1, std=0.02,
) {
  rows    = (vocab + vocab_multiple - 1) // vocab_multiple * vocab_multiple
  out_std = std / (2 * layers) ** 0.5

  tokens  = Embedding(rows, hidden, std=std)
  places  = Embedding(context, hidden, std=std)
  encoder = EncoderBlock(
    hidden,
    Attention(hidden, heads, head_size, false, attention_dropout, std, out_std),
    MLP(hidden, ffn, tanh_gelu, std, out_std),
    norm_eps, dropout,
  ) * layers
  encoder_norm = LayerNorm(hidden, eps=norm_eps)
  decoder = DecoderBlock(
    hidden,
    Attention(hidden, heads, head_size, true, attention_dropout, std, out_std),
    Attention(hidden, heads, head_size, false, attention_dropout, std, out_std),
    MLP(hidden, ffn, tanh_gelu, std, out_std),
    norm_eps, dropout,
  ) * decoder_layers
  norm = LayerNorm(hidden, eps=norm_eps)
  head = Linear(hidden, rows, std=std)
  tie head.weight = tokens.weight if tied

  forward(ids, mask, decoder_ids) {
    x = dropout(tokens(ids) + places(positions(ids)), dropout)
    encoded = encoder_norm(encoder(x, mask))
    y = dropout(tokens(decoder_ids) + places(positions(decoder_ids)), dropout)
    return head(norm(decoder(y, encoded, mask)))
  }
}
