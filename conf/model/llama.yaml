# The shipped Llama. Its sizes go in model.args.
spec: llama
