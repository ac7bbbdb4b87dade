model Net(vocab=11, hidden=8) {
  tokens = Embedding(vocab, hidden)
  mix    = Linear(hidden, hidden)
  head   = Linear(hidden, vocab, bias=false)
  tie head.weight = tokens.weight

  forward(ids) {
    return head(gelu(mix(tokens(ids))))
  }
}
