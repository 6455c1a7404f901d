"""M2M100 and NLLB, which differ only in their tokenizers."""

from typing import Any

from scrimp.backends.huggingface._files import Files
from scrimp.backends.huggingface.families._bart_like import BartLike
from scrimp.backends.huggingface.families._family import CodeForm, PieceModels, TokenizerLoader
from scrimp.backends.huggingface.families._special_tokens import with_codes_listed
from scrimp.models._network import AbsolutePositions

_M2M100_CODES = CodeForm(pattern=r"__[a-z]{2,3}(_\w+)?__", template="__{}__", example="myv")
_NLLB_CODES = CodeForm(pattern=r"[a-z]{3}_[A-Z][a-z]{3}", template="{}", example="myv_Cyrl")


class M2M100(BartLike):
    name = "m2m_100"
    subword_kind = "bpe"
    is_pre_norm = True
    has_embedding_norm = False
    head_bias = None

    def position_table(self, module: str, config: Any) -> AbsolutePositions:
        # As in fairseq, padding has a row of zeros, and the positions come after that row.
        return AbsolutePositions(table=f"{module}.weights", first=2, padding=config.pad_token_id)

    def corrected(self, files: Files, load: TokenizerLoader) -> Files:
        return with_codes_listed(files)

    def piece_models(self, tokenizer: Any) -> PieceModels:
        model = "sentencepiece.bpe.model"
        return PieceModels(source=model, target=model, decoding=model)

    def code_form(self, tokenizer: Any) -> CodeForm:
        return _NLLB_CODES if _is_nllb(tokenizer) else _M2M100_CODES

    def possible_codes(self, tokenizer: Any) -> dict[str, int]:
        return super().possible_codes(tokenizer) | getattr(tokenizer, "lang_token_to_id", {})

    def ends_with_code(self, tokenizer: Any, *, target: bool) -> bool:
        # NLLB's decoder is always forced to write the code first, so only a source follows this.
        return not target and bool(getattr(tokenizer, "legacy_behaviour", False))

    def exported_language(self, tokenizer: Any, code: str) -> str | None:
        if _is_nllb(tokenizer):
            return code
        # M2M100's class fails to load with a language that is not in its own list.
        language = code.strip("_")
        return language if language in tokenizer.lang_code_to_id else None


def _is_nllb(tokenizer: Any) -> bool:
    return not hasattr(tokenizer, "lang_token_to_id")
