# Mixtral: a Llama in which each token chooses `top_k` of several feed-forward networks.
# Parameters are named as in transformers' MixtralForCausalLM.

module Attention(hidden, heads, kv_heads, rope_theta) {
  kv_features = kv_heads * (hidden / heads)
  q_proj = Linear(hidden, hidden, bias=false)
  k_proj = Linear(hidden, kv_features, bias=false)
  v_proj = Linear(hidden, kv_features, bias=false)
  o_proj = Linear(hidden, hidden, bias=false)

  forward(x) {
    q = rotary(q_proj(x), heads, theta=rope_theta)
    k = rotary(k_proj(x), kv_heads, theta=rope_theta)
    v = v_proj(x)
    return o_proj(attention(q, k, v, heads=heads, kv_heads=kv_heads, causal=true))
  }
}

module Block(hidden, heads, kv_heads, ffn, experts, top_k, rope_theta, norm_eps) {
  self_attn                = Attention(hidden, heads, kv_heads, rope_theta)
  mlp                      = Experts(hidden, ffn, experts, top_k)
  input_layernorm          = RMSNorm(hidden, eps=norm_eps)
  post_attention_layernorm = RMSNorm(hidden, eps=norm_eps)

  forward(x) {
    x = x + self_attn(input_layernorm(x))
    return x + mlp(post_attention_layernorm(x))
  }
}

module Decoder(vocab, depth, hidden, heads, kv_heads, ffn, experts, top_k, rope_theta, norm_eps) {
  embed_tokens = Embedding(vocab, hidden)
  layers       = Block(hidden, heads, kv_heads, ffn, experts, top_k, rope_theta, norm_eps) * depth
  norm         = RMSNorm(hidden, eps=norm_eps)

  forward(ids) {
    return norm(layers(embed_tokens(ids)))
  }
}

model Mixtral(
  vocab=256, layers=12, hidden=768, heads=12, kv_heads=heads,
  ffn=7 * hidden // 2, experts=8, top_k=2,      # ffn is the width of each expert
  rope_theta=1000000, norm_eps=1e-5, tied=false,
) {
  require heads > 0 and hidden % heads == 0, "`heads` must divide `hidden`"
  require kv_heads > 0 and heads % kv_heads == 0, "`kv_heads` must divide `heads`"

  model   = Decoder(vocab, layers, hidden, heads, kv_heads, ffn, experts, top_k, rope_theta, norm_eps)
  lm_head = Linear(hidden, vocab, bias=false)
  tie lm_head.weight = model.embed_tokens.weight if tied

  forward(ids) {
    return lm_head(model(ids))
  }
}
