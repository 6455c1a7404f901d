"""The GGUF export. The quick tests read the file back, and the slow ones run it in llama.cpp."""

import ast
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

gguf = pytest.importorskip("gguf")
transformers = pytest.importorskip("transformers")

from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers  # noqa: E402

from scrimp import InputError  # noqa: E402
from scrimp.backends.causal.gguf import _tensors  # noqa: E402
from scrimp.backends.causal.gguf._export import (  # noqa: E402
    needed_bytes,
    require_supported,
    write_gguf,
)
from scrimp.memory import _host  # noqa: E402
from scrimp.memory._allocator import trim_heap  # noqa: E402
from tests.chat.gguf_models import (  # noqa: E402
    CHATML,
    CONVERSATION,
    MODELS,
    TOKENIZERS,
    ModelWeights,
    export,
    llama_server,
    small_config,
    small_model,
    varied_lines,
)
from tests.support import in_a_child, run_python  # noqa: E402

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-tokenize"), reason="needs llama.cpp")


@pytest.fixture
def model():
    return small_model("llama2")[0]


def metadata(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


def tokenizer_metadata(path):
    return {key.removeprefix("tokenizer.ggml."): value for key, value in metadata(path).items()}


def tensors(path):
    """Each tensor's type and values."""
    return {
        tensor.name: (tensor.tensor_type.name, gguf.dequantize(tensor.data, tensor.tensor_type))
        for tensor in gguf.GGUFReader(path).tensors
    }


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("name", ["smollm2", "llama2", "qwen2", "qwen3", "gemma3", "gemma3-images"])
def test_each_weight_is_where_llama_cpp_looks_for_it(tmp_path, name, int8):
    model, tokenizer = small_model(name)
    path = export(tmp_path, model, tokenizer, int8=int8)
    config = model.config.get_text_config()
    family = metadata(path)["general.architecture"]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config.num_hidden_layers)
    found = tensors(path)
    for source, parameter in model.named_parameters():
        if re.search("vision_tower|projector", source):
            continue
        target = names.get_name(source.replace("language_model.", ""), (".weight", ".bias"))
        type_name, values = found.pop(target)
        expected = parameter.detach().numpy()
        if family == "llama" and re.search("[qk]_proj", source):
            half = config.head_dim // 2
            order = np.arange(len(expected)).reshape(-1, 2, half).transpose(0, 2, 1).ravel()
            expected = expected[order]
        if family == "gemma3" and "norm" in source:
            expected = (expected + 1) * ((32 / 48) ** 0.5 if "q_norm" in source else 1)
        if expected.ndim == 1:
            assert type_name == "F32"
        else:
            assert type_name == ("Q8_0" if int8 and expected.shape[1] % 32 == 0 else "F16")
        tolerance = {"F32": 1e-6, "F16": 3e-4, "Q8_0": 3e-3}[type_name]
        np.testing.assert_allclose(values, expected, atol=tolerance)
    assert not found
    assert sorted(file.name for file in tmp_path.iterdir()) == ["Modelfile", "model.gguf"]


@pytest.mark.parametrize("int8", [False, True])
def test_the_size_of_a_chunk_changes_no_byte(tmp_path, monkeypatch, int8):
    model, tokenizer = small_model("llama2")
    whole = export(tmp_path, model, tokenizer, int8=int8).read_bytes()
    monkeypatch.setattr(_tensors, "_CHUNK_BYTES", 200)
    assert export(tmp_path, model, tokenizer, int8=int8).read_bytes() == whole


def test_no_matrix_is_read_whole(tmp_path, monkeypatch, model):
    sizes = []
    read = ModelWeights.rows

    def recorded(self, name, start, stop):
        rows = read(self, name, start, stop)
        sizes.append(rows.nbytes)
        return rows

    monkeypatch.setattr(ModelWeights, "rows", recorded)
    monkeypatch.setattr(_tensors, "_CHUNK_BYTES", 4096)
    export(tmp_path, model, TOKENIZERS["llama2"]())
    assert max(sizes) <= 4096
    assert sum(sizes) == 4 * model.num_parameters()


def test_llama3_frequencies_are_those_of_transformers(tmp_path):
    model, tokenizer = small_model("llama3")
    _, divisors = tensors(export(tmp_path, model, tokenizer))["rope_freqs.weight"]
    unscaled = 500.0 ** -(np.arange(8) / 8)
    np.testing.assert_allclose(unscaled / divisors, model.model.rotary_emb.inv_freq, rtol=1e-5)


@pytest.mark.parametrize(("int8", "value"), [(False, 1e5), (True, 1e8)])
def test_a_tensor_that_would_overflow_is_bf16(tmp_path, model, int8, value):
    model.lm_head.weight.data[-1, -1] = -value
    found = tensors(export(tmp_path, model, TOKENIZERS["llama2"](), int8=int8))
    assert [name for name, (kind, _) in found.items() if kind == "BF16"] == ["output.weight"]
    np.testing.assert_allclose(found["output.weight"][1], model.lm_head.weight.data, rtol=2**-8)


def test_a_weight_that_is_not_finite_is_an_error(tmp_path, model):
    model.lm_head.weight.data[3, 3] = torch.nan
    with pytest.raises(InputError, match="not finite"):
        export(tmp_path, model, TOKENIZERS["llama2"]())


def test_a_weight_too_many_or_too_few_is_refused(tmp_path, model):
    tokenizer = TOKENIZERS["llama2"]()
    model.model.norm.weight = None
    with pytest.raises(InputError, match=r"without model\.norm\.weight"):
        export(tmp_path, model, tokenizer)
    model.lm_head.bias = torch.nn.Parameter(torch.zeros(736))
    with pytest.raises(InputError, match=r"lm_head\.bias"):
        export(tmp_path, model, tokenizer)


@pytest.mark.parametrize("kind", ["gpt-2", "smollm", "qwen2", "llama-bpe", "smaug-bpe"])
def test_the_pre_tokenizer_is_found_from_the_structure(tmp_path, model, kind):
    tokenizer = TOKENIZERS[kind]()
    found = tokenizer_metadata(export(tmp_path, model, tokenizer))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    assert (found["model"], found["pre"]) == ("gpt2", kind)
    assert found["merges"] == [" ".join(pair) for pair in merges]
    assert found["tokenizer.chat_template"] == tokenizer.chat_template


def test_each_row_of_the_embedding_has_a_token_of_the_right_type(tmp_path, model):
    tokenizer = TOKENIZERS["gemma"]()
    found = tokenizer_metadata(export(tmp_path, model, tokenizer))
    assert found["tokens"][: len(tokenizer)] == tokenizer.convert_ids_to_tokens(
        range(len(tokenizer))
    )
    assert len(set(found["tokens"])) == len(found["scores"]) == model.config.vocab_size
    types = dict(zip(found["tokens"], found["token_type"], strict=True))
    examples = ["<|done|>", "\n\n", "▁▁", "<0x0A>", "e", "[PAD735]"]
    expected = ["CONTROL", "USER_DEFINED", "NORMAL", "BYTE", "NORMAL", "UNUSED"]
    assert [gguf.TokenType(types[token]).name for token in examples] == expected


def test_scores_follow_the_merges_and_not_the_ids(tmp_path, model):
    tokenizer = TOKENIZERS["llama2"]()
    found = tokenizer_metadata(export(tmp_path, model, tokenizer))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    merged = list(dict.fromkeys(left + right for left, right in merges))
    scores = dict(zip(found["tokens"], found["scores"], strict=True))
    assert sorted(scores, key=scores.get, reverse=True)[: len(merged)] == merged


def test_added_tokens_past_the_embedding_are_left_out(tmp_path, model):
    tokenizer = TOKENIZERS["gemma"]()
    tokenizer.add_tokens([f"<image{index}>" for index in range(50)])
    assert len(tokenizer_metadata(export(tmp_path, model, tokenizer))["tokens"]) == 736
    with pytest.raises(InputError, match="stop token 740"):
        export(tmp_path, model, tokenizer, stop_ids=[740])


@pytest.mark.parametrize(
    ("kind", "adds_start", "adds_spaces"),
    [
        ("qwen2", False, False),
        ("llama-bpe", True, False),
        ("gemma", True, False),
        ("llama2", True, False),
        ("llama2-base", True, True),
        ("llama2-legacy", True, True),
        ("prepending", True, True),
        ("plain-roles", False, False),  # Its tokenizer adds a start that its template lacks.
    ],
)
def test_a_prompt_starts_as_in_transformers(tmp_path, model, kind, adds_start, adds_spaces):
    found = tokenizer_metadata(export(tmp_path, model, TOKENIZERS[kind]()))
    assert (found["add_bos_token"], found["add_space_prefix"]) == (adds_start, adds_spaces)


def test_every_stop_is_in_both_files(tmp_path, model):
    tokenizer = TOKENIZERS["llama-bpe"]()
    stops = ["<|done|>", "<|finish|>", "<|head|>"]
    stop_ids = tokenizer.convert_tokens_to_ids(stops)
    found = tokenizer_metadata(export(tmp_path, model, tokenizer, stop_ids=stop_ids))
    assert [found[f"{key}_token_id"] for key in ("eot", "eos", "eom")] == stop_ids
    assert found["eos_token_ids"] == stop_ids
    assert commands(tmp_path)["PARAMETER stop"] == stops
    with pytest.raises(InputError, match="9 stop tokens"):
        export(tmp_path, model, tokenizer, stop_ids=range(9))


def commands(folder):
    """The Modelfile's quoted values. As in Ollama, one ends with a line that ends in quotes."""
    first, rest = (folder / "Modelfile").read_bytes().decode().split("\n", 1)
    assert first == "FROM ./model.gguf"
    command = re.compile(r'(SYSTEM|TEMPLATE|PARAMETER stop) """(.*?)"""\s*[\r\n]', re.DOTALL)
    assert command.sub("", rest) == ""
    assert re.sub("[\t\r\n]", "", rest).isprintable()
    found = {}
    for name, value in command.findall(rest):
        found.setdefault(name, []).append(value)
    return found


def go_strings(template):
    return [ast.literal_eval(text) for text in re.findall(r'"(?:[^"\\]|\\.)*"', template)]


@pytest.mark.parametrize("system", ['Say """hi""" {{ .Prompt }}\nFROM x', '"', "C:\\new\t\n"])
def test_a_system_prompt_stays_text(tmp_path, model, system):
    export(tmp_path, model, TOKENIZERS["qwen2"](), system=system)
    assert commands(tmp_path)["SYSTEM"] == [system]


@pytest.mark.parametrize("system", ['"""\nPARAMETER stop """a', 'x = """a""" \n\\', "Oui\u00a0!"])
def test_a_system_prompt_that_ollama_cannot_quote_goes_into_the_template(tmp_path, model, system):
    tokenizer = TOKENIZERS["qwen2"]()
    export(tmp_path, model, tokenizer, system=system)
    found = commands(tmp_path)
    assert "SYSTEM" not in found
    assert found["PARAMETER stop"] == ["<|im_end|>"]
    assert system in go_strings(found["TEMPLATE"][0])
    tokenizer.chat_template = None
    with pytest.raises(InputError, match="system prompt"):
        export(tmp_path, model, tokenizer, system=system)


def test_ollama_gets_the_text_between_turns_without_a_second_start(tmp_path, model):
    export(tmp_path, model, TOKENIZERS["llama-bpe"]())
    assert go_strings(commands(tmp_path)["TEMPLATE"][0]) == [
        "<|head|>system\n\n",
        "<|done|><|head|>user\n\n",
        "<|head|>user\n\n",
        "assistant",
        "<|done|><|head|>assistant\n\n",
        "<|done|><|head|>user\n\n",
        "system",
        "<|done|><|head|>assistant\n\n",
    ]


@pytest.mark.parametrize(
    "template",
    [CHATML.replace("m.role", "loop.index"), "{{ raise_exception('No plain text') }}", None],
)
def test_ollama_gets_no_template_that_would_be_wrong(tmp_path, model, template):
    tokenizer = TOKENIZERS["qwen2"]()
    tokenizer.chat_template = template
    found = metadata(export(tmp_path, model, tokenizer))
    assert found.get("tokenizer.chat_template") == template
    assert "TEMPLATE" not in commands(tmp_path)


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **parameters}}


@pytest.mark.parametrize(
    ("model_type", "changes", "named"),
    [
        ("gemma2", {}, "a gemma2 model"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("llama", rope("dynamic", factor=2.0), "dynamic"),
        ("llama", rope("linear", factor=2.0, partial_rotary_factor=0.5), "partial_rotary_factor"),
        ("mistral", {"sliding_window": 8}, "sliding_window"),
        ("qwen2", {"head_dim": 32}, "head_dim"),
        ("qwen2", rope("yarn", factor=4.0, attention_factor=2.0), "attention_factor"),
        (
            "qwen2",
            {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
            "sliding_window",
        ),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3", {"vocab_size": 512}, "vocab_size=512"),
        ("gemma3_text", {"layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "softcapping"),
    ],
)
def test_a_model_that_the_file_cannot_express_is_refused(model_type, changes, named):
    with pytest.raises(InputError, match=f"{named}.*--format huggingface"):
        require_supported(small_config(model_type, **changes), TOKENIZERS["qwen2"](), int8=False)


@pytest.mark.parametrize(
    ("kind", "part", "value", "named"),
    [
        ("qwen2", "pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True), "ByteLevel"),
        ("qwen2", "normalizer", normalizers.Lowercase(), "Lowercase"),
        ("qwen2", "model", models.WordLevel({"a": 0}, "a"), "WordLevel"),
        ("llama2", "pre_tokenizer", pre_tokenizers.Whitespace(), "Whitespace"),
        ("gemma", "pre_tokenizer", pre_tokenizers.Digits(), "Digits"),
        ("gemma", "model", models.BPE({"a": 0}, []), "falls back"),
        ("gemma", "model", models.BPE({"a": 0}, [], byte_fallback=True), "<0x00>"),
    ],
)
def test_an_unknown_tokenizer_is_refused(kind, part, value, named):
    tokenizer = TOKENIZERS[kind]()
    setattr(tokenizer.backend_tokenizer, part, value)
    with pytest.raises(InputError, match=named):
        require_supported(small_config("llama"), tokenizer, int8=False)


def test_an_unknown_pattern_is_refused():
    tokenizer = TOKENIZERS["qwen2"]()
    tokenizer.backend_tokenizer.pre_tokenizer[0] = pre_tokenizers.Split(Regex("[a-z]+"), "isolated")
    with pytest.raises(InputError, match=r"pre-tokenizer.*\[a-z\]"):
        require_supported(small_config("llama"), tokenizer, int8=False)


def test_a_token_that_swallows_spaces_is_refused():
    tokenizer = TOKENIZERS["qwen2"]()
    tokenizer.add_tokens([AddedToken("<|user|>", rstrip=True)])
    with pytest.raises(InputError, match="rstrip"):
        require_supported(small_config("llama"), tokenizer, int8=False)


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(InputError, match=r"scrimp\[export\]"):
        require_supported(small_config("llama"), TOKENIZERS["qwen2"](), int8=False)


def large_tokenizer(kind, size):
    """Every token has two merges, as the tokens of Gemma and Llama 3 have on average."""
    state = json.loads(TOKENIZERS[kind]().backend_tokenizer.to_str())
    vocab = state["model"]["vocab"]
    letters = [chr(0x4E00 + index) for index in range(64)]
    words = [a + b for a in letters for b in letters]
    words += [word + letter for word in words for letter in letters]
    words = words[: size - len(vocab) - len(letters)]
    for token in letters + words:
        vocab.setdefault(token, len(vocab))
    merges = [(word[:cut], word[cut:]) for word in words for cut in range(1, len(word))]
    backend = Tokenizer.from_str(json.dumps(state | {"added_tokens": [], "post_processor": None}))
    backend.model = models.BPE(vocab, merges, byte_fallback=kind == "gemma")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=CHATML)


class MadeUpWeights(ModelWeights):
    def rows(self, name, start, stop):
        """The first layer's last weights overflow, so the file is written twice."""
        value = 1e8 if name.endswith("0.mlp.down_proj.weight") else 0.5
        return np.full((stop - start, *self.shapes[name][1:]), value, dtype=np.float32)


def added_and_needed_bytes(folder, kind, size):
    tokenizer = large_tokenizer(kind, int(size))
    config = small_config(
        "llama", vocab_size=int(size), intermediate_size=16384, tie_word_embeddings=True
    )
    with torch.device("meta"):
        weights = MadeUpWeights(transformers.AutoModelForCausalLM.from_config(config))
    needed = needed_bytes(config, tokenizer)
    trim_heap()
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak.
    before = _host.resident_bytes()
    options = {"name": "large", "stop_ids": [0], "system": None, "int8": False}
    write_gguf(Path(folder), config, tokenizer, weights, **options)
    return _host.peak_resident_bytes() - before, needed


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="resets the kernel's record of the peak")
@pytest.mark.parametrize("kind", ["gemma", "qwen2"])
def test_needed_bytes_is_an_upper_bound(tmp_path, kind):
    child = run_python(*in_a_child(added_and_needed_bytes, tmp_path, kind, 262144))
    added, needed = json.loads(child.out)
    assert added <= needed <= 3 * added


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("kind", TOKENIZERS)
def test_llama_cpp_gives_the_same_ids(tmp_path, model, kind):
    tokenizer = TOKENIZERS[kind]()
    lines = varied_lines()
    if kind in ("llama2-base", "llama2-legacy"):  # llama.cpp adds a space even before a space.
        lines = [line.lstrip(" ") for line in lines]
    if kind in ("llama2", "plain-roles"):  # Here it adds none, to match in conversations.
        lines = [" " + line for line in lines]
    with llama_server(export(tmp_path, model, tokenizer)) as ask:
        for line in lines:
            ids = ask("tokenize", content=line)["tokens"]
            assert ids == tokenizer.encode(line, add_special_tokens=False), repr(line)
        if tokenizer.chat_template:
            prompt = ask("apply-template", messages=CONVERSATION)["prompt"]
            ids = ask("tokenize", content=prompt, add_special=True)["tokens"]
            assert ids == chat_ids(tokenizer)


def chat_ids(tokenizer):
    return tokenizer.apply_chat_template(CONVERSATION, add_generation_prompt=True)["input_ids"]


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_gives_the_same_continuation(tmp_path, name, int8):
    model, tokenizer = small_model(name)
    prompt = chat_ids(tokenizer)
    with llama_server(export(tmp_path, model, tokenizer, int8=int8)) as ask:
        steps = []
        for _ in range(16):  # One at a time, since the server holds back half a character.
            top = next_tokens(ask, prompt + [step[0]["id"] for step in steps])
            steps.append(top)
    chosen = [step[0]["id"] for step in steps]
    with torch.no_grad():
        logits = model(torch.tensor([prompt + chosen[:-1]])).logits[0, len(prompt) - 1 :]
    errors = [
        abs(token["logprob"] - expected[token["id"]].item())
        for step, expected in zip(steps, logits.log_softmax(-1), strict=True)
        for token in step
    ]
    assert max(errors) < (0.2 if int8 else 0.01)
    if not int8:
        assert chosen == logits.argmax(-1).tolist()


def next_tokens(ask, ids):
    """The likeliest tokens. The answer is forced to be text, but these are from before that."""
    answer = ask("completion", prompt=ids, n_predict=1, n_probs=10, grammar='root ::= "e"')
    return answer["completion_probabilities"][0]["top_logprobs"]


@pytest.mark.slow
@needs_llama_cpp
def test_llama_cpp_stops_at_every_stop(tmp_path, model):
    tokenizer = TOKENIZERS["llama-bpe"]()
    tokenizer.add_tokens([f"<|stop{index}|>" for index in range(3)], special_tokens=True)
    stops = ["<|done|>", "<|finish|>", "<|head|>", "<|stop0|>", "<|stop1|>", "<|stop2|>"]
    stop_ids = tokenizer.convert_tokens_to_ids(stops)
    with llama_server(export(tmp_path, model, tokenizer, stop_ids=stop_ids)) as ask:
        for stop in stop_ids:
            answer = ask("completion", prompt="a", n_predict=4, logit_bias=[[stop, 100]])
            assert (answer["stop_type"], answer["tokens_predicted"]) == ("eos", 1)


@pytest.mark.slow
@pytest.mark.downloads
@needs_llama_cpp
def test_smollm2_has_the_same_ids_in_llama_cpp(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    path = export(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(name), tokenizer)
    text = "<|im_end|>".join(varied_lines())  # Each line is then split by itself.
    command = ["llama-tokenize", "-m", path, "--stdin", "--ids", "--no-escape", "--log-disable"]
    done = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
    assert json.loads(done.stdout) == tokenizer.encode(text)
