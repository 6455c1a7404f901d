"""CTranslate2 on a model that `scrimp export` wrote.

python ctranslate2_search.py MODEL_FOLDER INPUT OUTPUT THREADS [BEAM [COMPUTE_TYPE]]
"""

import sys
from pathlib import Path


def main(
    model: str, source: str, out: str, threads: str, beam: str = "5", kind: str = "float32"
) -> None:
    sys.modules |= {"torch": None, "transformers": None}  # its converters would import them
    import ctranslate2
    import sentencepiece

    subwords = sentencepiece.SentencePieceProcessor(f"{model}/vocab.model")
    translator = ctranslate2.Translator(
        model, inter_threads=int(threads), intra_threads=1, compute_type=kind
    )
    lines = subwords.encode(Path(source).read_text().splitlines(), out_type=str)
    found = translator.translate_batch(lines, beam_size=int(beam), max_batch_size=32)
    Path(out).write_text("".join(f"{subwords.decode(each.hypotheses[0])}\n" for each in found))


if __name__ == "__main__":
    main(*sys.argv[1:])
