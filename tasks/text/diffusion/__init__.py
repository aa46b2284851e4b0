"""The diffusion model over character embeddings that DiffuAdv and DiffuSeq share."""
