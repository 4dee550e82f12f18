"""InternLM2's tokenizer, which the checkpoints supply only as remote code and a SentencePiece model.

It has its own module because defining the class imports transformers.
"""

from pathlib import Path
from typing import Any, ClassVar

from transformers import PreTrainedTokenizer, PreTrainedTokenizerFast

from rl_rewards.errors import require
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.tokenizer import tokenizer_of

# One piece of the vocabulary is a NUL, which newer releases of SentencePiece refuse to load. This
# noncharacter replaces the NUL, both in the vocabulary and in every text.
_NUL_REPLACEMENT = "\ufdd1"


def load_without_remote_code(source: Checkpoint) -> Any:
    if source.file("tokenizer.json"):
        return PreTrainedTokenizerFast.from_pretrained(source.location, revision=source.revision)
    if source.file("tokenizer.model"):
        return InternLM2Tokenizer.from_pretrained(source.location, revision=source.revision)
    return tokenizer_of(source)


class InternLM2Tokenizer(PreTrainedTokenizer):
    """A plain SentencePiece tokenizer. The config gives some unused pieces names such as <|im_start|>."""

    vocab_files_names: ClassVar = {"vocab_file": "tokenizer.model"}

    def __init__(self, vocab_file: str, **settings: Any) -> None:
        model = require("sentencepiece.sentencepiece_model_pb2", "models").ModelProto()
        model.ParseFromString(Path(vocab_file).read_bytes())
        pieces_with_nul = [piece for piece in model.pieces if "\0" in piece.piece]
        for piece in pieces_with_nul:
            piece.piece = piece.piece.replace("\0", _NUL_REPLACEMENT)
        self._nul = _NUL_REPLACEMENT if pieces_with_nul else "\0"
        sentencepiece = require("sentencepiece", "models")
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())

        defaults = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
        settings = {**defaults, **settings, "special_tokens_pattern": "bos"}
        super().__init__(**settings)

    @property
    def vocab_size(self) -> int:
        return self._processor.get_piece_size()

    def get_vocab(self) -> dict[str, int]:
        return {self.convert_ids_to_tokens(i): i for i in range(self.vocab_size)} | self.added_tokens_encoder

    def _tokenize(self, text: str) -> list[str]:
        return self._processor.encode(text.replace("\0", self._nul), out_type=str)

    def _convert_token_to_id(self, token: str) -> int:
        return self._processor.piece_to_id(token)

    def _convert_id_to_token(self, index: int) -> str:
        return self._processor.id_to_piece(index)
