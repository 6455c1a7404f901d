"""CTranslate2 on a model that `scrimp export` wrote.

python ctranslate2_search.py MODEL_FOLDER INPUT OUTPUT THREADS [BEAM [TYPE [PREFIX [FIRST_TOKEN]]]]
"""

import sys
from collections.abc import Callable
from pathlib import Path

BATCH = 32
PRETRAINED_RATIO = 1.5  # target tokens for each source token, as scrimp assumes of such a model

Codec = tuple[Callable[[list[str]], list[list[str]]], Callable[[list[str]], str]]


def own_subwords(model: str) -> Codec:
    import sentencepiece

    subwords = sentencepiece.SentencePieceProcessor(f"{model}/vocab.model")
    return (lambda lines: subwords.encode(lines, out_type=str)), subwords.decode


def marian_subwords(model: str) -> Codec:
    import sentencepiece

    subwords = sentencepiece.SentencePieceProcessor(f"{model}/source.spm")

    def encode(lines: list[str]) -> list[list[str]]:
        return [[*each, "</s>"] for each in subwords.encode(lines, out_type=str)]

    return encode, subwords.decode


def pretrained_subwords(model: str) -> Codec:
    if Path(model, "source.spm").exists():
        return marian_subwords(model)
    import tokenizers

    subwords = tokenizers.Tokenizer.from_file(f"{model}/tokenizer.json")

    def encode(lines: list[str]) -> list[list[str]]:
        return [each.tokens for each in subwords.encode_batch(lines)]

    return encode, subwords.decoder.decode


def main(
    model: str,
    source: str,
    out: str,
    threads: str,
    beam: str = "5",
    kind: str = "float32",
    prefix: str = "",
    first_token: str = "",
) -> None:
    sys.modules |= {"torch": None, "transformers": None}  # its converters would import them
    import ctranslate2

    is_own = Path(model, "vocab.model").exists()
    encode, decode = own_subwords(model) if is_own else pretrained_subwords(model)
    ratio = 1 if is_own else PRETRAINED_RATIO
    translator = ctranslate2.Translator(
        model, inter_threads=int(threads), intra_threads=1, compute_type=kind
    )
    lines = encode([prefix + line for line in Path(source).read_text().splitlines()])
    order, found = sorted(range(len(lines)), key=lambda row: -len(lines[row])), {}
    for start in range(0, len(order), BATCH):
        rows = order[start : start + BATCH]
        # This is about scrimp's limit. With the default of 256, a line that loops would cost more.
        limit = int(2 * ratio * len(lines[rows[0]])) + 10
        batch = [lines[row] for row in rows]
        results = translator.translate_batch(
            batch,
            [[first_token]] * len(batch) if first_token else None,
            beam_size=int(beam),
            max_decoding_length=limit,
            asynchronous=True,
        )
        found.update(zip(rows, results, strict=True))
    best = (found[row].result().hypotheses[0] for row in range(len(lines)))
    Path(out).write_text("".join(f"{decode(each)}\n" for each in best))


if __name__ == "__main__":
    main(*sys.argv[1:])
