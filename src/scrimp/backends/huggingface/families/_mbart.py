"""mBART and mBART-50, which differ only in their tokenizers."""

from typing import Any

from scrimp.backends.huggingface._files import Files
from scrimp.backends.huggingface.families._bart_like import BartLike
from scrimp.backends.huggingface.families._family import CodeForm, TokenizerLoader
from scrimp.backends.huggingface.families._special_tokens import with_codes_listed
from scrimp.models._network import AbsolutePositions

_CODES = CodeForm(pattern=r"[a-z]{2,3}_[A-Z]{2}", template="{}", example="myv_RU")


class MBart(BartLike):
    name = "mbart"
    subword_kind = "unigram"
    is_pre_norm = True
    has_embedding_norm = True

    def position_table(self, module: str, config: Any) -> AbsolutePositions:
        # fairseq, which trained it, numbers the positions from after the padding token's id.
        return AbsolutePositions(table=f"{module}.weight", first=2)

    def corrected(self, files: Files, load: TokenizerLoader) -> Files:
        return with_codes_listed(files)

    def code_form(self, tokenizer: Any) -> CodeForm:
        return _CODES

    def ends_with_code(self, tokenizer: Any, *, target: bool) -> bool:
        return _is_first_mbart(tokenizer)

    def starts_from_code(self, tokenizer: Any) -> bool:
        return _is_first_mbart(tokenizer)

    def exported_language(self, tokenizer: Any, code: str) -> str | None:
        # mBART-50's class fails to load with a code that is not in its own list.
        is_strict = "MBart50" in type(tokenizer).__name__
        if is_strict and code not in tokenizer.lang_code_to_id:
            return None
        return code


def _is_first_mbart(tokenizer: Any) -> bool:
    import transformers

    return isinstance(tokenizer, transformers.MBartTokenizer)
