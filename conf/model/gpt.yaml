# The shipped GPT. Its sizes go in model.args.
spec: gpt
