# BLOOM: ALiBi in place of positions, a LayerNorm after the embedding, a tied head.
# Parameters are named as in transformers' BloomForCausalLM, so weights pass between the two.

module Attention(hidden, heads) {
  query_key_value = Linear(hidden, 3 * hidden)
  dense           = Linear(hidden, hidden)

  forward(x) {
    q, k, v = chunk(query_key_value(x), 3, heads=heads)
    return dense(attention(q, k, v, heads=heads, causal=true, alibi=true))
  }
}

module MLP(hidden) {
  dense_h_to_4h = Linear(hidden, 4 * hidden)
  dense_4h_to_h = Linear(4 * hidden, hidden)

  forward(x) {
    return dense_4h_to_h(gelu(dense_h_to_4h(x), approximate=true))
  }
}

module Block(hidden, heads) {
  input_layernorm          = LayerNorm(hidden)
  self_attention           = Attention(hidden, heads)
  post_attention_layernorm = LayerNorm(hidden)
  mlp                      = MLP(hidden)

  forward(x) {
    x = x + self_attention(input_layernorm(x))
    return x + mlp(post_attention_layernorm(x))
  }
}

module Decoder(vocab, depth, hidden, heads) {
  word_embeddings           = Embedding(vocab, hidden)
  word_embeddings_layernorm = LayerNorm(hidden)
  h                         = Block(hidden, heads) * depth
  ln_f                      = LayerNorm(hidden)

  forward(ids) {
    return ln_f(h(word_embeddings_layernorm(word_embeddings(ids))))
  }
}

model Bloom(vocab=256, layers=12, hidden=768, heads=12) {
  require heads > 0 and hidden % heads == 0, "`heads` must divide `hidden`"

  transformer = Decoder(vocab, layers, hidden, heads)
  lm_head     = Linear(hidden, vocab, bias=false)
  tie lm_head.weight = transformer.word_embeddings.weight

  forward(ids) {
    return lm_head(transformer(ids))
  }
}
