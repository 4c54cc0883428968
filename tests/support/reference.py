"""Independent oracles: NVFP4 decoded with plain PyTorch, and transformers' models with an adapter merged in."""

import json
import re
from contextlib import contextmanager
from functools import cache

import torch
import transformers
from safetensors.torch import load_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def decode(codes, block_scales, global_scale):
    nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()
    values = E2M1.to(codes.device)[nibbles] * block_scales.float().repeat_interleave(16, -1)
    return values * global_scale[..., None, None]


def stored_tensors(folder):
    return {name: value for file in sorted(folder.glob("*.safetensors")) for name, value in load_file(file).items()}


def decoded_tensors(folder):
    stored = stored_tensors(folder)
    tensors = {}
    for name, value in stored.items():
        if name.endswith("weight_packed"):
            module = name.removesuffix("_packed")
            tensors[module] = decode(value, stored[f"{module}_scale"], 1 / stored[f"{module}_global_scale"][0])
        elif value.dtype == torch.uint8:
            tensors[name] = decode(value, stored[f"{name}_scale"], stored[f"{name}_scale_2"])
        elif value.dtype == torch.float8_e4m3fn and f"{name}_scale" in stored:
            tensors[name] = value.float() * stored[f"{name}_scale"].float().reshape(-1, 1)
        elif "_scale" not in name:
            tensors[name] = value.float()
    return tensors


def _text_model_tensors(folder):
    """Without a wrapper's prefix and its other tensors, and with the usual names for MiniMax's experts."""
    tensors = {}
    for name, value in decoded_tensors(folder).items():
        if not re.match(r"mtp|model\.visual|vision_tower|mm_projector", name):
            name = re.sub(r"\.w([123])\.", lambda w: f".{['gate', 'down', 'up'][int(w[1]) - 1]}_proj.", name)
            tensors[name.replace("language_model.", "")] = value
    return tensors


class Reference:
    """transformers in float32. Adapters are in PEFT's per-expert naming, and gradients flow back to them."""

    def __init__(self, folder):
        raw = json.loads((folder / "config.json").read_text())
        raw.pop("quantization_config", None)
        config = transformers.CONFIG_MAPPING[raw["model_type"]].from_dict(raw).get_text_config()
        self.model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        ).eval()
        self.base = _text_model_tensors(folder)

    def weights(self, adapter, scale):
        merged = dict(self.base)
        for key, a in adapter.items():
            if ".lora_A." in key:
                name = key.removeprefix("base_model.model.").replace(".lora_A.", ".")
                merged[name] = merged[name] + scale * adapter[key.replace("lora_A", "lora_B")] @ a
        weights = {name.replace("router.layer", "router"): w for name, w in merged.items() if ".experts." not in name}
        for parent in {re.sub(r"\.\d+\.\w+\.weight$", "", name) for name in merged if ".experts." in name}:
            count = sum(name.startswith(f"{parent}.") for name in merged) // 3
            gate, up, down = (
                torch.stack([merged[f"{parent}.{e}.{leaf}_proj.weight"] for e in range(count)])
                for leaf in ("gate", "up", "down")
            )
            weights |= {f"{parent}.gate_up_proj": torch.cat([gate, up], 1), f"{parent}.down_proj": down}
        if self.model.config.model_type == "minimax_m2":
            weights = {name.replace("block_sparse_moe", "mlp"): weight for name, weight in weights.items()}
        weights.setdefault("lm_head.weight", weights["model.embed_tokens.weight"])
        assert weights.keys() == self.model.state_dict().keys()
        return weights

    @contextmanager
    def routed(self, routes):
        """Granite's routers see -inf for all experts but `routes`, which is `[tokens but the last, layers, top_k]`."""
        layers = iter(torch.cat([routes, routes[-1:]]).unbind(1))

        class Masked(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                if function.__name__ == "topk":
                    args = (args[0] + torch.full_like(args[0], -torch.inf).scatter(1, next(layers), 0.0), *args[1:])
                return function(*args, **kwargs or {})

        with Masked():
            yield

    def logits(self, pairs, adapter=None, scale=1.0):
        """For each (prompt ids, completion ids), the logits that predict the completion."""
        weights = self.weights(adapter or {}, scale)
        results = []
        for prompt, completion in pairs:
            ids = torch.tensor([prompt + completion])
            out = torch.func.functional_call(self.model, weights, (ids,), {"use_cache": False}, tie_weights=False)
            results.append(out.logits[0, len(prompt) - 1 : -1])
        return results

    def logprobs(self, pairs, adapter=None, scale=1.0, temperature=1.0, top_p=1.0):
        results = []
        for (_, completion), logits in zip(pairs, self.logits(pairs, adapter, scale), strict=True):
            logits = (
                transformers.TopPLogitsWarper(top_p)(None, logits / temperature) if top_p < 1 else logits / temperature
            )
            results.append(logits.log_softmax(-1)[range(len(completion)), completion])
        return results


reference_for = cache(Reference)


def per_expert_names(spec, adapter):
    """A stacked adapter under PEFT's names, with shared factors repeated. It does not use postrain's mapping."""
    named = {}
    for name, value in adapter.items():
        module, _, side = name.rpartition(".")
        parent, _, leaf = module.rpartition(".")
        if parent.endswith(".experts"):
            for e, matrix in enumerate(value.expand(spec.architecture.experts.count, -1, -1)):
                named[f"base_model.model.{parent}.{e}.{leaf}.{side}.weight"] = matrix
        else:
            named[f"base_model.model.{name}.weight"] = value[0]
    return named
