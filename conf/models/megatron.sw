# Megatron-LM's GPT, with its defaults. `shardwright import` turns a launch script into its arguments.

module Attention(hidden, heads, kv_heads, head_size, rope_theta, qkv_bias, bias, dropout, std, out_std) {
  query = Linear(hidden, heads * head_size, bias=qkv_bias, std=std)
  key   = Linear(hidden, kv_heads * head_size, bias=qkv_bias, std=std)
  value = Linear(hidden, kv_heads * head_size, bias=qkv_bias, std=std)
  proj  = Linear(heads * head_size, hidden, bias=bias, std=out_std)

  forward(x) {
    q = rotary(query(x), heads, theta=rope_theta) if rope_theta > 0 else query(x)
    k = rotary(key(x), kv_heads, theta=rope_theta) if rope_theta > 0 else key(x)
    v = value(x)
    return proj(attention(q, k, v, heads=heads, kv_heads=kv_heads, causal=true, dropout=dropout))
  }
}

module MLP(hidden, ffn, activation, bias, std, out_std) {
  up   = Linear(hidden, ffn, bias=bias, std=std)
  down = Linear(ffn, hidden, bias=bias, std=out_std)

  forward(x) {
    h = up(x)
    return down(
      relu(h) ** 2 if activation == "squared_relu" else gelu(h, approximate=activation == "gelu_tanh")
    )
  }
}

module GatedMLP(hidden, ffn, bias, std, out_std) {
  gate = Linear(hidden, ffn, bias=bias, std=std)
  up   = Linear(hidden, ffn, bias=bias, std=std)
  down = Linear(ffn, hidden, bias=bias, std=out_std)

  forward(x) {
    return down(silu(gate(x)) * up(x))
  }
}

module Block(hidden, attn, mlp, rms_norm, norm_eps, dropout) {
  ln1 = RMSNorm(hidden, eps=norm_eps) if rms_norm else LayerNorm(hidden, eps=norm_eps)
  ln2 = RMSNorm(hidden, eps=norm_eps) if rms_norm else LayerNorm(hidden, eps=norm_eps)

  forward(x) {
    x = x + dropout(attn(ln1(x)), dropout)
    return x + dropout(mlp(ln2(x)), dropout)
  }
}

model Megatron(
  vocab=256, vocab_multiple=128, layers=12, hidden=768, heads=12, kv_heads=heads,
  head_size=hidden / heads, activation="gelu",
  ffn=8 * hidden // 3 // 64 * 64 if activation == "swiglu" else 4 * hidden,
  position="learned", context=2048, rope_theta=10000, rms_norm=false, norm_eps=1e-5,
  bias=true, qkv_bias=bias, tied=true, dropout=0.1, attention_dropout=0.1, std=0.02,
  experts=0, top_k=2, expert_ffn=ffn, normalize=true,
) {
  require kv_heads > 0 and heads % kv_heads == 0, "`kv_heads` must divide `heads`"
  require ffn > 0, "`ffn` must be above 0; with swiglu and `hidden` below 24, set it (--ffn-hidden-size)"
  require (
    activation == "gelu" or activation == "gelu_tanh" or activation == "swiglu"
    or activation == "squared_relu"
  ), "`activation` must be gelu, gelu_tanh, swiglu or squared_relu"
  require (
    position == "learned" or position == "rotary" or position == "none"
  ), "`position` must be learned, rotary or none"
  require experts == 0 or (activation == "swiglu" and not bias), "`experts` need swiglu and no bias"

  rows    = (vocab + vocab_multiple - 1) // vocab_multiple * vocab_multiple
  theta   = rope_theta if position == "rotary" else 0
  out_std = std / (2 * layers) ** 0.5

  tokens = Embedding(rows, hidden, std=std)
  places = Embedding(context, hidden, std=std) if position == "learned" else none
  blocks = Block(
    hidden,
    Attention(hidden, heads, kv_heads, head_size, theta, qkv_bias, bias, attention_dropout, std, out_std),
    Experts(hidden, expert_ffn, experts, top_k, normalize, std) if experts > 0
      else GatedMLP(hidden, ffn, bias, std, out_std) if activation == "swiglu"
      else MLP(hidden, ffn, activation, bias, std, out_std),
    rms_norm, norm_eps, dropout,
  ) * layers
  norm = RMSNorm(hidden, eps=norm_eps) if rms_norm else LayerNorm(hidden, eps=norm_eps)
  head = Linear(hidden, rows, bias=false, std=std)
  tie head.weight = tokens.weight if tied

  forward(ids) {
    x = tokens(ids) + places(positions(ids)) if position == "learned" else tokens(ids)
    return head(norm(blocks(dropout(x, dropout))))
  }
}
