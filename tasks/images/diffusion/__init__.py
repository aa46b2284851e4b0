"""Diffusion priors, the sampler that runs them backwards, and the distances that guide it."""
