"""One function for each command. Each imports its own work, so that none waits for another's."""

import json as json_format
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import App, Parameter

from scrimp import __version__
from scrimp.backends._registration import CHAT
from scrimp.backends._registry import backend_of, open_model
from scrimp.cli import _demo
from scrimp.cli._console import say
from scrimp.cli._flags import Columns, ConfigFile, FileList, with_training_flags
from scrimp.cli._output import Output, compressing
from scrimp.distributed._launch import launch
from scrimp.errors import InputError
from scrimp.memory._allocator import without_collecting
from scrimp.memory._sizes import format_size
from scrimp.runs._folder import RunFolder
from scrimp.search._settings import SearchSettings
from scrimp.settings._config import TrainConfig, check_setting
from scrimp.settings._config_file import config_from, given_settings
from scrimp.settings._saved import Wishes
from scrimp.settings._values import column_names
from scrimp.tasks._result import TrainResult
from scrimp.tasks.chat._asking import NEW_TOKENS, Asking
from scrimp.text._sources import Reading, TextFile
from scrimp.text.documents._glossary import glossary_bytes

if TYPE_CHECKING:
    from scrimp.tasks.translation.inference._translator import Translator

app = App(
    name="scrimp",
    version=__version__,
    help="Train and run sequence models inside one stated memory budget.",
    default_parameter=Parameter(allow_repeating=True),
)

_Run = Annotated[Path, Parameter(help="The run folder.")]
_Model = Annotated[
    Path, Parameter(help="A run folder, an export, a Hugging Face folder, or a name on the hub.")
]
_Prefix = Annotated[
    str | None, Parameter(help="Text to put before each line. By default the run's own.")
]
_Prompt = Annotated[
    str | None,
    Parameter(help="How to ask a language model, with {text}. By default the run's own."),
]
_Template = Annotated[
    bool | None, Parameter(help="Whether a prompt goes through the model's chat template.")
]
_System = Annotated[
    str | None, Parameter(help="A system message, where there is none. By default the run's own.")
]
_Glossary = Annotated[Path | None, Parameter(help="A table of terms and their translations.")]
_Protect = Annotated[
    list[str] | None,
    Parameter(
        help="A regular expression for text that must not change. It may be given several times.",
        negative=(),
        consume_multiple=False,
        allow_leading_hyphen=True,
        json_list=False,
    ),
]
_Split = Annotated[
    bool | None,
    Parameter(help="Translate a line by sentences. By default, unless training had several."),
]
_Raw = Annotated[bool, Parameter(help="Give each line to the model as it is.", negative=())]
_Precision = Annotated[
    Literal["fp32", "bf16", "int8"],
    Parameter(help="Of the weights and products. int8 is the smallest, and on a CPU the fastest."),
]
_Beam = Annotated[int, Parameter(help="Beam size; 1 is greedy search.")]
_LengthPenalty = Annotated[
    float, Parameter(help="Scores are divided by the length to this power; 0 favours short.")
]
_NBest = Annotated[
    int | None, Parameter(help="Write each line as a JSON list of N translations with scores.")
]
_Memory = Annotated[
    str | None, Parameter(help="Budget, as 400MiB or 50%. By default 80% of available memory.")
]
_Device = Annotated[str, Parameter(help="auto, cpu, cuda or cuda:N.")]
_Threads = Annotated[int | None, Parameter(help="CPU threads. By default PyTorch's.")]
_Encoding = Annotated[str, Parameter(help="Encoding of input with no byte order mark.")]
_Header = Annotated[
    bool | None, Parameter(help="Whether a table's first row names its columns. By default judged.")
]
_From = Annotated[str | None, Parameter(name="--from", help="The input's language.")]
_To = Annotated[str | None, Parameter(name="--to", help="The output's language.")]
_Json = Annotated[bool, Parameter(help="Print one JSON object.", negative=())]


@app.command(sort_key=0)
def demo(
    *,
    out: Annotated[Path | None, Parameter(help="Keep the run in this folder.")] = None,
    steps: Annotated[int, Parameter(help="Updates to train for.")] = _demo.STEPS,
) -> None:
    """Learn English pronunciation in a few minutes and 512 MiB (768 with CUDA's PyTorch)."""
    from scrimp.cli import _tables

    with ExitStack() as stack:
        folder = out
        if folder is None:
            folder = Path(stack.enter_context(TemporaryDirectory(prefix="scrimp-demo-")))
        say("Learning to pronounce English words from the CMU dictionary.")
        result = _train_showing_progress(_demo.prepare(folder, steps))
        _tables.show_demo(_demo.examine_held_out(folder), result.budget_bytes)


@app.command(sort_key=1)
@with_training_flags
def train(*, config: ConfigFile = None, **flags: Any) -> None:
    """Train a translation model or fine-tune a chat model, or resume either."""
    from scrimp.cli._progress import show_weights
    from scrimp.tasks import _train

    if not launch().is_rank_zero:
        _train.train(config_from(config, flags))
        return
    show_weights(_train_showing_progress(config_from(config, flags)))


@app.command(sort_key=2)
@with_training_flags
def plan(*, config: ConfigFile = None, json: _Json = False, **flags: Any) -> None:
    """Show how a training run would use memory, and the minimum budget that it needs."""
    from scrimp.cli import _tables
    from scrimp.tasks import _train

    given = given_settings(config, flags)
    sizes_given = given.keys() >= {"vocab_size", "max_len"}
    summary = _train.plan(TrainConfig(**given), sizes_given=sizes_given)
    if not launch().is_rank_zero:
        return
    if json:
        print(json_format.dumps(summary))
    else:
        _tables.show_plan(summary)


@app.command(sort_key=3)
def generate(
    run: _Model,
    /,
    *,
    input: Annotated[
        Path | None,
        Parameter(help="A prompt on each line, or a table of conversations. By default stdin."),
    ] = None,
    output: Annotated[
        Path | None, Parameter(help="One JSON object for each prompt. By default stdout.")
    ] = None,
    system: _System = None,
    max_new_tokens: Annotated[int, Parameter(help="The most tokens in an answer.")] = NEW_TOKENS,
    temperature: Annotated[float, Parameter(help="Above 0, tokens are sampled.")] = 0.0,
    seed: Annotated[int, Parameter(help="Seed of the sampling.")] = 1,
    memory: _Memory = None,
    device: _Device = "auto",
    threads: _Threads = None,
    encoding: _Encoding = "utf-8",
) -> None:
    """Answer prompts with a language model. At a terminal, chat with it."""
    from scrimp.cli import _generating
    from scrimp.tasks.chat._generator import Generator

    check_setting("encoding", encoding)
    asking = Asking(max_new_tokens, temperature, seed)
    asking.check()
    destination = Output(output, [input], run)
    blocks = _generating.checked(input, Reading(encoding))
    generator = Generator.load(run, memory, device=device, threads=threads, system=system)
    if memory is None:
        say(f"Budget {format_size(generator.budget_bytes)}, 80% of what is available.")
    if input is None and output is None and sys.stdin.isatty():
        _generating.chat(generator, asking)
        return
    with destination.opened() as raw, compressing(raw, destination.file) as file:
        _generating.answer_all(generator, blocks, asking, file)


@app.command(sort_key=4)
def translate(
    run: _Model,
    /,
    *,
    input: Annotated[
        Path | None, Parameter(help="Input file, or text:FILE for its lines. By default stdin.")
    ] = None,
    output: Annotated[
        Path | None, Parameter(help="Output file; a catalogue there is updated. By default stdout.")
    ] = None,
    beam: _Beam = 5,
    length_penalty: _LengthPenalty = 1.0,
    n_best: _NBest = None,
    source: _From = None,
    target: _To = None,
    prefix: _Prefix = None,
    prompt: _Prompt = None,
    template: _Template = None,
    glossary: _Glossary = None,
    protect: _Protect = None,
    split: _Split = None,
    raw: _Raw = False,
    precision: _Precision = "fp32",
    memory: _Memory = None,
    device: _Device = "auto",
    threads: _Threads = None,
    encoding: _Encoding = "utf-8",
    columns: Annotated[
        str | None, Parameter(help="The column to translate, and then any column to fill.")
    ] = None,
    header: _Header = None,
    review: Annotated[
        Path | None, Parameter(help="Write the output's lines to check to this file, as JSON.")
    ] = None,
) -> None:
    """Translate lines of text, or subtitles, a message catalogue or a table."""
    with without_collecting():
        from scrimp.cli._files import Files
        from scrimp.cli._translating import Translating
        from scrimp.tasks.translation.inference._translator import direction_of, options_of

    check_setting("encoding", encoding)
    search = SearchSettings(beam, length_penalty, 1 if n_best is None else n_best, bool(n_best))
    reading = Reading(encoding, column_names(columns, (0, 1, 2)), header=header)
    files = Files(input, output, review, reading, run, glossary)
    if n_best:
        files.require_lines("--n-best")
    held = files.held_bytes() + glossary_bytes(glossary)
    wishes = Wishes(prefix, prompt, template=template)
    translator = _load(run, memory, device, threads, beam, held, wishes, precision)
    direction = direction_of(translator, source, target, ("--from", "--to"))
    options = options_of(translator, direction, split, raw, glossary, encoding, protect or ())
    Translating(translator, direction, search, options).run(files, as_json=bool(n_best))


@app.command(sort_key=5)
def score(
    run: _Model,
    /,
    *,
    test: Annotated[FileList, Parameter(help="Source and reference files, or tabular files.")],
    against: Annotated[
        Path | None, Parameter(help="Another model, to compare with by a paired bootstrap.")
    ] = None,
    output: Annotated[
        Path | None, Parameter(help="Keep the translations in this file, a line for each.")
    ] = None,
    beam: _Beam = 5,
    length_penalty: _LengthPenalty = 1.0,
    source: _From = None,
    target: _To = None,
    prefix: _Prefix = None,
    prompt: _Prompt = None,
    template: _Template = None,
    glossary: _Glossary = None,
    protect: _Protect = None,
    split: _Split = None,
    raw: _Raw = False,
    precision: _Precision = "fp32",
    memory: _Memory = None,
    device: _Device = "auto",
    threads: _Threads = None,
    encoding: _Encoding = "utf-8",
    columns: Annotated[Columns, Parameter(help="The source and reference columns.")] = None,
    header: _Header = None,
    json: _Json = False,
) -> None:
    """Print the BLEU and chrF of a test set of pairs, or the loss of conversations' answers."""
    from scrimp.cli import _scoring
    from scrimp.tasks.chat._generator import open_language_model
    from scrimp.text.conversations._files import read_examples

    check_setting("encoding", encoding)
    search = SearchSettings(beam, length_penalty, needs_scores=False)
    reading = Reading(encoding, column_names(columns), header=header)
    if _scores_a_loss(run, test, prompt, reading):
        if output:
            raise InputError("Conversations get a loss and no translations. Leave out --output.")
        wishes = Wishes(template=template)
        load = partial(
            open_language_model, memory=memory, device=device, threads=threads, wishes=wishes
        )
        read = partial(read_examples, test, reading)
        _scoring.of_answers(load, run, against, read, threads).show(as_json=json)
        return
    destination = _output_for_scoring(output, test, glossary, [run, against or run])
    from scrimp.tasks.translation.inference._scoring import TestSet
    from scrimp.tasks.translation.inference._translator import options_of

    def loaded(name: Path) -> _scoring.Loaded:
        text = TestSet(test, reading, RunFolder(name), (source, target), compares=bool(against))
        held = text.held_bytes + glossary_bytes(glossary)
        wishes = Wishes(prefix, prompt, template=template)
        translator = _load(name, memory, device, threads, beam, held, wishes, precision)
        direction = text.direction(translator)
        options = options_of(translator, direction, split, raw, glossary, encoding, protect or ())
        return _scoring.Loaded(text, translator, options)

    _scoring.of_pairs(loaded, run, against, search, destination).show(as_json=json)


@app.command(sort_key=6)
def report(run: _Run, /) -> None:
    """Write a run's memory, curves and samples to report.html in its folder."""
    from scrimp.tasks._reporting import write_report

    print(write_report(RunFolder(run)))


@app.command(sort_key=7)
def export(
    run: _Model,
    /,
    *,
    out: Annotated[Path, Parameter(help="The folder to write.")],
    format: Annotated[
        Literal["ctranslate2", "huggingface", "packed", "peft", "gguf"] | None,
        Parameter(help="By default ctranslate2, and huggingface for a language model."),
    ] = None,
    quantization: Annotated[
        Literal["float32", "int8"], Parameter(help="int8 is the smallest. For gguf, it is Q8_0.")
    ] = "float32",
    source: _From = None,
    target: _To = None,
    prefix: _Prefix = None,
    memory: _Memory = None,
    precision: Annotated[
        Literal["fp32", "bf16"] | None,
        Parameter(help="Of a language model's weights for huggingface. By default fp32."),
    ] = None,
) -> None:
    """Write a trained model for another engine to serve, or packed for scrimp to run alone."""
    from scrimp.backends._exporting import ExportRequest

    folder = RunFolder(run)
    request = ExportRequest(out, format, quantization == "int8", source, target, memory, precision)
    saved, backend = open_model(folder, Wishes(prefix))
    say(f"Wrote the model to {out}. {backend.load().export(saved, folder, request)}")


def _scores_a_loss(run: Path, test: list[str], prompt: str | None, reading: Reading) -> bool:
    from scrimp.text.conversations._files import holds_examples

    if prompt is not None or not holds_examples(test[0], reading):
        return False
    return backend_of(RunFolder(run)).task == CHAT


def _output_for_scoring(
    path: Path | None, test: list[str], glossary: Path | None, models: list[Path]
) -> Output | None:
    """Check the file against all that the command reads."""
    if path is None:
        return None
    sources = [TextFile.named(name).path for name in test]
    sources += [glossary] if glossary else []
    output, *_ = [Output(path, sources, model) for model in models]
    return output


def _train_showing_progress(config: TrainConfig) -> TrainResult:
    from scrimp.cli._progress import TrainingDisplay
    from scrimp.tasks import _train

    with TrainingDisplay(config) as display:
        result = _train.train(config, on_event=display.show)
    display.finish(result)
    return result


def _load(
    run: Path,
    memory: str | None,
    device: str,
    threads: int | None,
    beam: int,
    held: int,
    wishes: Wishes,
    precision: _Precision,
) -> "Translator":
    from scrimp.tasks.translation.inference._engine import Loading
    from scrimp.tasks.translation.inference._translator import Translator

    request = Loading(RunFolder(run), memory, device, threads, beam, held, wishes, precision)
    translator = Translator(request)
    if memory is None:
        say(f"Budget {format_size(translator.budget_bytes)}, 80% of what is available.")
    return translator
