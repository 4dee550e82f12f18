"""InternLM2's tokenizer, which the checkpoints supply only as remote code and a SentencePiece model."""

from pathlib import Path
from typing import Any, ClassVar

from transformers import PreTrainedTokenizer, PreTrainedTokenizerFast

from rl_rewards.errors import require
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.tokenizer import tokenizer_of

# One of its pieces is a NUL, which newer releases of SentencePiece refuse to load.
_NUL_STAND_IN = "\ufdd1"


def load_without_remote_code(source: Checkpoint) -> Any:
    if source.file("tokenizer.json"):
        return PreTrainedTokenizerFast.from_pretrained(source.location, revision=source.revision)
    if source.file("tokenizer.model"):
        return InternLM2Tokenizer.from_pretrained(source.location, revision=source.revision)
    return tokenizer_of(source)


class InternLM2Tokenizer(PreTrainedTokenizer):
    """Plain SentencePiece. The config renames some unused pieces, to <|im_start|> and the like."""

    vocab_files_names: ClassVar = {"vocab_file": "tokenizer.model"}

    def __init__(self, vocab_file: str, **settings: Any) -> None:
        model = require("sentencepiece.sentencepiece_model_pb2", "models").ModelProto()
        model.ParseFromString(Path(vocab_file).read_bytes())
        with_nul = [piece for piece in model.pieces if "\0" in piece.piece]
        for piece in with_nul:
            piece.piece = piece.piece.replace("\0", _NUL_STAND_IN)
        self._nul = _NUL_STAND_IN if with_nul else "\0"
        processor = require("sentencepiece", "models").SentencePieceProcessor
        self._pieces = processor(model_proto=model.SerializeToString())
        defaults = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
        super().__init__(**defaults | settings | {"special_tokens_pattern": "bos"})

    @property
    def vocab_size(self) -> int:
        return self._pieces.get_piece_size()

    def get_vocab(self) -> dict[str, int]:
        return {self.convert_ids_to_tokens(i): i for i in range(self.vocab_size)} | self.added_tokens_encoder

    def _tokenize(self, text: str) -> list[str]:
        return self._pieces.encode(text.replace("\0", self._nul), out_type=str)

    def _convert_token_to_id(self, token: str) -> int:
        return self._pieces.piece_to_id(token)

    def _convert_id_to_token(self, index: int) -> str:
        return self._pieces.id_to_piece(index)
