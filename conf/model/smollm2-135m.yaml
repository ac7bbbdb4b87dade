# SmolLM2, 135M parameters, with its pretrained weights.
hf: HuggingFaceTB/SmolLM2-135M-Instruct
