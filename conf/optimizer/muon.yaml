# Muon for hidden matrices, and AdamW for embeddings, heads and vectors.
name: muon
