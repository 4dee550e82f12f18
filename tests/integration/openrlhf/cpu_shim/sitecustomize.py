"""Lets OpenRLHF train on a CPU, by rewriting its CUDA calls as it is imported. Every process gets this."""

import re
import sys
from importlib.machinery import PathFinder, SourceFileLoader

REWRITES = {
    r'f"cuda:\{torch.cuda.current_device\(\)\}"|torch.cuda.current_device\(\)|"cuda"': '"cpu"',
    r"torch.cuda.(synchronize|empty_cache|set_device|current_stream)\(\w*\)": "None",
    # vLLM's CPU backend repacks its weights and cannot be given new ones.
    r"self._init_vllm_sync_group\(backend\)|sync_fn\(param, count, num_params\)": "pass",
    # Only a GPU's memory can be given back.
    r'"enable_sleep_mode": vllm_enable_sleep': '"enable_sleep_mode": False',
    r"await self.llm.(sleep|wake_up)\(.*\)": "pass",
    r"(?m)^(def (offload|reload)_deepspeed_states\(.*\):)$": r"\1\n    return",
    # DeepSpeed would compile its own.
    r'"type": "AdamW",\s*"params": \{': '\\g<0>"torch_adam": True, ',
}


class Rewriting(SourceFileLoader):
    def get_code(self, name):
        source = self.get_source(name)
        for pattern, replacement in REWRITES.items():
            source = re.sub(pattern, replacement, source)
        return compile(source, self.path, "exec")

    @staticmethod
    def find_spec(name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name.startswith("openrlhf.") else None
        if spec and spec.origin:
            spec.loader = Rewriting(name, spec.origin)
        return spec


sys.meta_path.insert(0, Rewriting)
