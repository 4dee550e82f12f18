"""Loading a tokenizer."""

from os import PathLike, fspath
from typing import Any

from rl_rewards.errors import UsageError, require


def load_tokenizer(source: Any, *, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    """A tokenizer, from its name or folder. One that is already loaded is passed on."""
    if not isinstance(source, str | PathLike):
        return source
    transformers = require("transformers", "tokenizers")
    name = fspath(source)
    fix = "Set tokenizer= to the name or folder of the one that the model was trained with"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name, revision=revision, trust_remote_code=trust_remote_code
        )
    except Exception as error:
        raise UsageError(f"cannot load the tokenizer of '{name}'. {fix}. ({error})") from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:  # it makes up an empty one if it must
        raise UsageError(f"'{name}' has no tokenizer. {fix}")
    return tokenizer
