"""Chat templates and tokenizers in `ask` and `eval`, on a tiny model whose tokens are bytes."""

import json
from pathlib import Path

import pytest
import random_model as models
from conftest import KVSKIM, LLAMA, ROOT, refusal, run
from kvskim._eval.hosts.llama import LlamaHost
from kvskim._eval.options import parse
from loopback import serve

DOCUMENT, QUESTION = "The keeper owns a red boat.", "What colour is it?"
TEMPLATES = Path(run(ROOT / "scripts" / "llama.sh", "source").stdout.strip()) / "models/templates"
# Those for text to speech take no chat.
PUBLISHED = sorted(set(TEMPLATES.glob("*.jinja")) - set(TEMPLATES.glob("*-tts.jinja")))


@pytest.fixture
def with_template(tmp_path):
    def write(template):
        path = tmp_path / "model.gguf"
        models.write(models.SHAPES["tiny-text"], path, template)
        return path

    return write


def ask(model, document=DOCUMENT):
    path = model.with_name("document.txt")
    path.write_text(document)
    return [KVSKIM, "ask", "-m", model, "-f", path, "-t", "1", "-n", "1", "--json", QUESTION]


def prompt_tokens(*arguments):
    return json.loads(run(*ask(*arguments)).stdout)["prompt_tokens"]


def test_every_published_template_is_taken(with_template):
    assert len(PUBLISHED) >= 70
    bare = prompt_tokens(with_template("{{ messages[0].content }}"))
    for path in PUBLISHED:
        assert prompt_tokens(with_template(path.read_text())) > bare, path.name


@pytest.mark.parametrize("name", ["gemma-4-31B-it.", "Qwen3.5", "gpt-oss", "SmolLM3"])
def test_the_prompt_is_as_long_as_llama_servers(with_template, name):
    model = with_template(next(path for path in PUBLISHED if name in path.name).read_text())
    messages = [{"role": "user", "content": f"{DOCUMENT}\n\n{QUESTION}"}]
    with serve([LLAMA / "llama-server", "-m", model, "-t", "1", "-c", "8192"]) as server:
        chat = {"messages": messages, "chat_template_kwargs": {"enable_thinking": False}}
        prompt = server.request("/apply-template", chat)["prompt"]
        tokens = server.request("/tokenize", {"content": prompt, "add_special": True})["tokens"]
    assert prompt_tokens(model) == len(tokens)


def test_only_the_template_can_write_control_tokens(with_template):
    model = with_template("<|turn|>{{ messages[0].content }}<|turn|>")
    text = f"a\n\n{QUESTION}".replace(" ", "\N{LOWER ONE EIGHTH BLOCK}").encode()
    assert prompt_tokens(model, "a") == len(text) + 3, "the start, and one for each <|turn|>"
    for markup in ("<|turn|>", "</s>", "{{bos_token}}", "KVSKIM-MESSAGE"):
        assert prompt_tokens(model, f"a{markup}") == len(text) + 3 + len(markup)


def test_a_space_may_take_three_tokens(with_template):
    model = with_template("")
    assert prompt_tokens(model, "a" + " " * 100 + "b") == prompt_tokens(model, "ab") + 300


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{% if %}", "failed: "),
        ("{{ raise_exception('No users here') }}", "No users here"),
        ("Hello", "does not write the user's message"),
    ],
)
def test_a_broken_template_is_refused_with_its_cause(with_template, template, words):
    message = refusal(*ask(with_template(template)), env={"ASAN_OPTIONS": "detect_leaks=0"})
    assert "chat template" in message and words in message


def test_eval_tells_a_template_the_same_date_every_day(with_template):
    model = with_template("{{ strftime_now('%d %b %Y') }}{{ messages[0].content }}")
    host = LlamaHost(parse(["-m", str(model)]))
    with host, host.opened([]):
        assert host.chat.opening[1:] == host.chat.encode("15 Jan 2026")
