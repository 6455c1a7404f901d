"""CTranslate2 on a model that `scrimp export` wrote.

python ctranslate2_search.py MODEL_FOLDER INPUT OUTPUT THREADS [BEAM [COMPUTE_TYPE]]
"""

import sys
from pathlib import Path

BATCH = 32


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
    order, found = sorted(range(len(lines)), key=lambda row: -len(lines[row])), {}
    for start in range(0, len(order), BATCH):
        rows = order[start : start + BATCH]
        # This is about scrimp's limit. With the default of 256, a line that loops would cost more.
        limit = 2 * len(lines[rows[0]]) + 10
        batch = [lines[row] for row in rows]
        results = translator.translate_batch(
            batch, beam_size=int(beam), max_decoding_length=limit, asynchronous=True
        )
        found.update(zip(rows, results, strict=True))
    best = (found[row].result().hypotheses[0] for row in range(len(lines)))
    Path(out).write_text("".join(f"{subwords.decode(each)}\n" for each in best))


if __name__ == "__main__":
    main(*sys.argv[1:])
