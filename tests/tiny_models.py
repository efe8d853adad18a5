"""Tiny random checkpoints in the hub's format, and transformers as the oracle for them."""

from pathlib import Path

import torch
import transformers

COMMON = dict(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=3,
    num_attention_heads=4,
    num_key_value_heads=4,
    max_position_embeddings=4096,
    initializer_range=0.1,
    rms_norm_eps=1e-5,
    bos_token_id=0,
    eos_token_id=1,
)
LATENT = dict(q_lora_rank=48, kv_lora_rank=32, qk_rope_head_dim=16, qk_nope_head_dim=16, v_head_dim=32)
EXPERTS = dict(n_routed_experts=8, num_experts_per_tok=2, moe_intermediate_size=64, first_k_dense_replace=1)
GROUPS = dict(n_group=4, topk_group=2)
INDEXER = dict(index_n_heads=16, index_head_dim=32, index_topk=8)
REAL_WIDTHS = dict(kv_lora_rank=512, qk_rope_head_dim=64, qk_nope_head_dim=128, v_head_dim=128)


def yarn(mscale):
    rope = dict(rope_type="yarn", rope_theta=1e4, factor=40.0, original_max_position_embeddings=128)
    return dict(
        rope_parameters=dict(rope, mscale=mscale, mscale_all_dim=mscale), max_position_embeddings=5120
    )


LLAMA3 = dict(
    rope_type="llama3",
    rope_theta=1e4,
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=64,
)
KINDS = {
    "v2": ("deepseek_v2", LATENT | EXPERTS | yarn(0.707) | dict(q_lora_rank=None)),
    "v3": ("deepseek_v3", LATENT | EXPERTS | GROUPS | yarn(1.0)),
    "v32": ("deepseek_v32", LATENT | EXPERTS | GROUPS | INDEXER | yarn(1.0)),
    "llama": ("llama", dict(num_key_value_heads=2, tie_word_embeddings=True, rope_parameters=LLAMA3)),
    "glm5": ("glm_moe_dsa", LATENT | EXPERTS | INDEXER | dict(indexer_types=["full", "shared", "full"])),
    "glm4": ("glm4_moe_lite", LATENT | EXPERTS | dict(num_attention_heads=5, num_key_value_heads=5)),
    "youtu": ("youtu", LATENT),
}


def make_tiny(kind, folder, *, seed=0, real_widths=False, shard_size="1GB", **config) -> Path:
    """Save a float32 model with a vocabulary of 256 and no tokenizer. `config` overrides any field."""
    model_type, fields = KINDS[kind]
    if real_widths:
        fields = fields | (dict(head_dim=64) if kind == "llama" else REAL_WIDTHS)
        fields |= dict(index_head_dim=128) if "index_topk" in fields else {}
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        settings = transformers.AutoConfig.for_model(model_type, **(COMMON | fields | config))
        model = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.float32)
        # Norms start as ones and biases as zeros, which would hide a tensor that is never loaded.
        for tensor in model.state_dict().values():
            if tensor.dim() == 1:
                tensor += 0.2 * torch.randn_like(tensor)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return Path(folder)


def random_prompt(length, seed=0) -> list[int]:
    return torch.randint(2, 256, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


class Oracle:
    """transformers in float32 on the CPU. `model` is a folder or a hub name."""

    def __init__(self, model):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            model, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        ).eval()

    @torch.no_grad()
    def logits(self, tokens) -> torch.Tensor:
        """[tokens, vocabulary], from one pass."""
        return self.model(torch.tensor([list(tokens)]), use_cache=False).logits[0]

    def logprobs(self, prompt, output) -> list[float]:
        """The log-probability of each token of `output`, given all that comes before it."""
        scores = self.logits([*prompt, *output])[len(prompt) - 1 : -1].log_softmax(-1)
        return scores[range(len(output)), list(output)].tolist()

    @torch.no_grad()
    def greedy(self, prompt, max_tokens) -> tuple[list[int], list[float]]:
        """Exactly `max_tokens` tokens, whether or not one is end-of-text, and their log-probabilities."""
        tokens, logprobs, cache = [], [], None
        for _ in range(max_tokens):
            result = self.model(torch.tensor([tokens[-1:] or list(prompt)]), past_key_values=cache)
            logprob, token = result.logits[0, -1].log_softmax(-1).max(-1)
            tokens.append(int(token))
            logprobs.append(float(logprob))
            cache = result.past_key_values
        return tokens, logprobs
