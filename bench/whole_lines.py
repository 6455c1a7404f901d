"""What sentences, capitals and protected text cost a model, on Multi30k's test2016.

    python bench/whole_lines.py MULTI30K_FOLDER MODEL [--prefix TEXT] [--lines N] [--beam K]

MODEL translates English to French. Protected text goes between two words that are picked at random,
and a pair of tags around a word that follows an article.
"""

import argparse
import gzip
import random
import re
import time
from pathlib import Path

import sacrebleu

import scrimp

INSERTED = {
    "placeholder": ["%s", "%1$s", "%(count)d", "{name}", "{{a.b}}", "https://example.org/a?b=1"],
    "number": ["42", "283.82", "1987", "XK-4821"],
    "emoji": ["😀", "👍🏽", "🇫🇷"],
}


def bleu(found: list[str], references: list[str]) -> float:
    return sacrebleu.corpus_bleu(found, [references], force=True).score


def caseless_chrf(found: list[str], references: list[str]) -> float:
    return sacrebleu.CHRF(lowercase=True).corpus_score(found, [references]).score


def in_sixes(lines: list[str]) -> list[str]:
    return [" ".join(lines[at : at + 6]) for at in range(0, len(lines), 6)]


def with_protected(line: str, kind: str, rng: random.Random) -> tuple[str, list[str]]:
    words = line.split()
    if kind != "tags":
        words.insert(rng.randint(1, len(words) - 1), text := rng.choice(INSERTED[kind]))
        return " ".join(words), [text]
    after_article = [n for n in range(1, len(words)) if words[n - 1].lower() in ("a", "an", "the")]
    place = rng.choice(after_article or [1])
    words[place] = re.sub(r"^(.+?)(\W*)$", r"<b>\1</b>\2", words[place])
    return " ".join(words), ["<b>", "</b>"]


def taken_out(line: str, texts: list[str]) -> str:
    for text in texts:
        line = line.replace(text, "").replace(text.replace(".", ","), "")
    return " ".join(line.split())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("model")
    parser.add_argument("--prefix")
    parser.add_argument("--lines", type=int, default=1000)
    parser.add_argument("--beam", type=int, default=5)
    args = parser.parse_args()
    sources, references = (
        gzip.decompress((args.data / f"test2016.{side}.gz").read_bytes())
        .decode()
        .splitlines()[: args.lines]
        for side in ("en", "fr")
    )
    translator = scrimp.Translator.load(args.model, "2GiB", device="cpu", prefix=args.prefix)

    def translate(lines: list[str], *, raw: bool = False) -> list[str]:
        return translator.translate(lines, args.beam, raw=raw)

    translate(sources[:20])
    seconds, found = {True: 0.0, False: 0.0}, dict[bool, list[str]]()
    for raw in (True, False, False, True)[: 2 if args.prefix else 4]:
        start = time.perf_counter()
        found[raw] = translate(sources, raw=raw)
        seconds[raw] += time.perf_counter() - start
    clean, scores = found[False], [bleu(found[raw], references) for raw in (True, False)]
    print(
        f"Clean: BLEU {scores[1]:.2f}; raw {scores[0]:.2f}; "
        f"{seconds[False] / seconds[True]:.2f}× its time."
    )

    ended = [n for n, line in enumerate(sources) if line.endswith(".")]
    six, wanted, alone = (
        in_sixes([side[n] for n in ended]) for side in (sources, references, clean)
    )
    print(f"Six to a line: BLEU {bleu(translate(six), wanted):.2f}; one {bleu(alone, wanted):.2f}.")
    for name, change in ("Capitals", str.upper), ("Title Case", str.title):
        score = caseless_chrf(translate(list(map(change, sources))), references)
        print(f"{name}: caseless chrF {score:.2f}; clean {caseless_chrf(clean, references):.2f}.")

    rng = random.Random(0)
    for kind in *INSERTED, "tags":
        lines, texts = zip(*(with_protected(line, kind, rng) for line in sources), strict=True)
        pairs = list(zip(translate(list(lines)), texts, strict=True))
        same = sum(all(line.count(text) == 1 for text in own) for line, own in pairs)
        local = sum(
            all(line.count(t) != 1 == line.count(t.replace(".", ",")) for t in own)
            for line, own in pairs
        )
        score = bleu([taken_out(*pair) for pair in pairs], references)
        print(
            f"{kind}: {same} of {len(pairs)} unchanged, "
            f"{local} with a decimal comma; BLEU {score:.2f}.",
            flush=True,
        )
    for line, (translation, _) in list(zip(lines, pairs, strict=True))[:30]:
        print(*(re.findall("<b>(.*)</b>", text) for text in (line, translation)), end="; ")


if __name__ == "__main__":
    main()
