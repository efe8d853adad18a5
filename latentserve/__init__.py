"""Split prefill/decode serving for MLA language models, over FP8 latent KV pages."""
