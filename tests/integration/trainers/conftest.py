import ast
import asyncio
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.openrlhf import write_placeholders
from tests.support.policy import byte_tokenizer


class OpenRLHF:
    """The pieces of OpenRLHF that run on a CPU. 0.11.2 is installed; older versions lie in folders."""

    def __init__(self):
        self.tokenizer = byte_tokenizer()

    def path(self, version, name):
        import openrlhf

        old = Path(sys.prefix, f"openrlhf-{version}", "openrlhf")
        return (Path(openrlhf.__path__[0]) if version == "0.11.2" else old) / name

    def old_client(self, version):
        return SimpleNamespace(**runpy.run_path(self.path(version, "utils/remote_rm_utils.py")))

    def run_statement(self, version, name, start, **names):
        """Run one top-level statement of a module, whose imports need a GPU or an older transformers."""
        statements = ast.parse(self.path(version, name).read_text()).body
        code = next(ast.unparse(node) for node in statements if ast.unparse(node).startswith(start))
        exec(code, names)
        return names

    def parse(self, flags, version="0.11.2"):
        """The arguments that training would start with, after the real parser and its checks."""
        names = {"__name__": "__main__", "train": (parsed := []).append}
        exec("import argparse, os; from datetime import datetime", names)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "argv", ["train_ppo_ray", *flags])
            self.run_statement(version, "cli/train_ppo_ray.py", "if __name__", **names)
        return parsed[0]

    def roll_out(self, url, rows, max_length=2048):
        """The real client's results for rows of (chat, completion, label), all sent at once."""
        from openrlhf.utils.agent import SingleTurnAgentExecutor

        executor = SingleTurnAgentExecutor(url)

        def execute(chat, completion, label):
            async def generate(*_, **__):
                ids = self.tokenizer.encode(completion + self.tokenizer.eos_token)
                output = SimpleNamespace(token_ids=ids, finish_reason="stop", logprobs=None)
                return SimpleNamespace(outputs=[output])

            prompt = self.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
            sampling, engine = (
                SimpleNamespace(max_tokens=64, logprobs=None),
                SimpleNamespace(generate=generate),
            )
            return executor.execute(prompt, label, sampling, max_length, self.tokenizer, engine)

        async def execute_all():
            return await asyncio.gather(*(execute(*row) for row in rows))

        return asyncio.run(execute_all())

    def experiences(self, results, args):
        """Rollouts carried through the real advantage computation, with no KL penalty and values of 0."""
        import torch
        from openrlhf.trainer.ppo_utils.experience_maker import RemoteExperienceMaker
        from openrlhf.trainer.ppo_utils.samples_generator import SamplesGenerator

        strategy = SimpleNamespace(args=args)
        generator = SamplesGenerator(strategy, None, None, self.tokenizer, [])
        maker = RemoteExperienceMaker(*[None] * 4, SimpleNamespace(value=0.0), strategy, self.tokenizer)
        batches = maker.split_rollout_samples(
            [generator._process_response_into_experience(r) for r in results]
        )
        for batch in batches:
            batch.kl, batch.values = torch.zeros(2, *batch.action_mask.shape)
        return maker.compute_advantages_and_returns(batches)

    def at_last_token(self, experiences, field):
        return [
            values[mask.bool()][-1].item()
            for batch in experiences
            for values, mask in zip(getattr(batch, field), batch.action_mask, strict=True)
        ]


@pytest.fixture(scope="session")
def openrlhf(tmp_path_factory):
    import transformers.modeling_utils  # noqa: F401  # before the placeholders, or it would use them

    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(write_placeholders(tmp_path_factory.mktemp("placeholders")))
        import openrlhf.trainer.ppo_utils.experience_maker
        import openrlhf.trainer.ppo_utils.samples_generator  # noqa: F401
    for name in [name for name in sys.modules if name.partition(".")[0] in ("flash_attn", "vllm")]:
        del sys.modules[name]
    return OpenRLHF()
