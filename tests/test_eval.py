import gzip
import json
import shutil
import subprocess
import time
from dataclasses import replace
from html.parser import HTMLParser

import pytest
import random_model as models
from conftest import BUILD, KVSKIM, LETTERS, ROOT, document_with_fact, refusal, run

NEWEST_ONLY = "quest,budget=1"  # reads the first page and the newest, whatever the query
FACT = "The lighthouse keeper is called Ottoline."
CASE = {
    "context": document_with_fact(FACT, 1800),
    "question": "What is the lighthouse keeper called?",
    "answers": ["Otto", "Ottoline"],
}
LINE = json.dumps(CASE)
# The model wavers over how to word CASE's answer, which makes that a near tie. This one counts.
CODE = "The vault's code is 7390214."
SURE_CASE = {
    "context": document_with_fact(CODE, 1800),
    "question": "What is the vault's code? Write only its digits.",
    "answers": ["7390214"],
}
# A tokenizer of single bytes needs this length, and would take minutes over the built-in novel.
TINY_PROSE = ["-l", "6144", "--contexts", "1", "--tasks", "prose"]
TINY_PROSE += ["--text", ROOT / "examples" / "letters.txt"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("eval")
    yield path
    shutil.rmtree(path)


@pytest.fixture
def tiny(random_model):
    return random_model("tiny-text")


def command(model, folder, *options, timed=False):
    """With one thread, since two mostly wait for each other when another suite has a core."""
    options = ("-t", "1", *options, *["--no-timing"][timed:])
    return [KVSKIM, "eval", "-m", model, "--dir", folder, *options]


def evaluate(*arguments, timed=False, **options):
    return json.loads(run(*command(*arguments, timed=timed), "--json", **options).stdout)


def own_cases(tmp_path, text):
    path = tmp_path / "cases.jsonl"
    path.write_bytes(text.encode())
    return ["--contexts", "0", "--cases", path]


def saved_results(folder):
    """By their files, with the time at which each was written."""
    return {path: path.stat().st_mtime_ns for path in folder.glob("results/*/*") if not path.suffix}


@pytest.fixture(scope="module")
def gate_run(model, folder, tmp_path_factory):
    """Too few cases for a pass, which test_gate.py has."""
    cases = tmp_path_factory.mktemp("cases") / "unanswerable.jsonl"
    cases.write_text(json.dumps({**CASE, "context": FACT, "answers": ["Barnaby"]}))
    options = ["--contexts", "1", "--cases", cases]
    return evaluate(model, folder, "-l", "1536", *options, "-p", "dense", "-p", NEWEST_ONLY)


def test_dense_against_dense_shows_no_difference(gate_run):
    dense = gate_run["policies"][0]
    assert (dense["policy"], dense["verdict"]) == ("dense", "not-exercised")
    assert dense["kept"]["count"] >= 15
    assert dense["kept"]["mean"] == dense["same_top"]["mean"] == dense["share_read"] == 1
    assert dense["kept"]["low"] == pytest.approx(0.025 ** (1 / dense["kept"]["count"]))
    assert dense["answer_kl"]["mean"] <= gate_run["stock"]["answer_kl"]["mean"] < 0.01
    assert dense["kl"]["high"] == dense["kl_p99"] == 0
    assert dense["perplexity"] == gate_run["dense"]["perplexity"] < 100
    assert 0 < gate_run["stock"]["kl"]["mean"] < 0.01, "stock is a second implementation"
    assert all(context["tokens"] <= 1536 for context in gate_run["contexts"])


def test_keeping_only_the_newest_rows_fails(gate_run):
    bad = gate_run["policies"][1]
    assert bad["verdict"] == "fail" and len(bad["reasons"]) == 4 and "Use dense" in bad["next"]
    assert bad["kept"]["mean"] < 0.1 and bad["kl"]["low"] > 0.01
    assert bad["answer_kl_above_stock"]["low"] > 1
    assert bad["share_read"] < 0.1 and bad["stats"]["sparse_steps"] == bad["stats"]["decode_steps"]


def test_a_policy_that_skipped_nothing_gets_no_pass_but_the_length_that_it_needs(tiny, folder):
    (idle,) = evaluate(tiny, folder, "-p", "quest,budget=16384", *TINY_PROSE)["policies"]
    assert idle["verdict"] == "not-exercised" and idle["kept"]["count"] == idle["kl"]["count"] == 0
    assert "up to 16384 tokens" in idle["reasons"][0] and "--length 17408" in idle["next"]


def test_a_quantised_cache_is_judged_like_a_policy_and_a_long_reply_is_sampled(tiny, folder):
    options = ["--beside", "Q4_0", "-p", "dense", "-p", "expected,keep=0.1", "--sample", "12"]
    report = evaluate(tiny, folder, *options, *TINY_PROSE)
    dense, evicting, cache = report["policies"]
    assert cache["policy"] == "q4_0 cache" and cache["share_read"] == pytest.approx(4.5 / 16)
    assert cache["kl"]["mean"] > 0 == dense["kl"]["mean"] and cache["verdict"] != "not-exercised"
    assert evicting["stats"]["sparse_steps"] == evicting["stats"]["decode_steps"] > 0
    assert dense["sample"] == report["dense"]["sample"] and dense["sample"]["tokens"] == 12
    assert evicting["sample"]["text"] != dense["sample"]["text"]


def test_a_cache_that_llama_cpp_aborts_on_is_refused_before_any_work(random_model, tmp_path):
    model, kept = random_model("deep-experts"), tmp_path / "kept"
    options = ["-p", "dense", "--beside", "q8_0"]
    options += own_cases(tmp_path, json.dumps({**CASE, "context": FACT}))
    assert "LLAMA_ATTN_ROT_DISABLE=1" in refusal(*command(model, kept, *options))
    assert not kept.exists()
    report = evaluate(model, kept, *options, env={"LLAMA_ATTN_ROT_DISABLE": "1"})
    assert report["policies"][1]["policy"] == "q8_0 cache"


def test_the_cache_type_in_use_is_a_control_that_is_exact_but_not_the_same(tiny, folder):
    report = evaluate(tiny, folder, "--beside", "f16", "-p", "dense", *TINY_PROSE)
    dense, control = report["policies"]
    assert dense["perplexity"] == report["dense"]["perplexity"] != control["perplexity"]
    assert control["perplexity"] == pytest.approx(dense["perplexity"], rel=1e-4)
    assert control["share_read"] == 1


def test_a_policy_that_changes_prefill_reads_the_context_itself(tiny, folder):
    """On q4_0 rows auto's steps are dense, so only its prefill can differ."""
    options = [tiny, folder, "--cache-type", "q4_0", *TINY_PROSE]
    options += ["-p", "auto,skip=0", "-p", "auto,skip=1", "-p", "dense"]
    report = evaluate(*options)
    rounded, skipping, dense = report["policies"]
    assert dense["kl"]["mean"] == 0 and dense["prefill"]["share_skipped"] is None
    assert 0 < rounded["kl"]["mean"] < skipping["kl"]["mean"]
    assert rounded["prefill"]["share_skipped"] == 0 < skipping["prefill"]["share_skipped"]
    assert rounded["stats"]["sparse_steps"] == 0 and rounded["verdict"] != "not-exercised"
    assert evaluate(*options)["policies"] == report["policies"]


def test_a_run_too_short_for_lossy_steps_says_that_decode_was_not_exercised(tiny, folder):
    options = [tiny, folder, "-p", "auto,skip=0", "--cache-type", "q8_0", *TINY_PROSE]
    options[options.index("6144")] = "4096"
    (auto,) = evaluate(*options)["policies"]
    assert auto["stats"]["sparse_steps"] == 0 < auto["kl"]["count"]
    assert auto["verdict"] == "not-exercised" and "decode was not exercised" in auto["reasons"][0]
    assert "--length 8192" in auto["next"]


def test_a_run_too_short_for_integer_prefill_says_that_it_was_not_exercised(
    model, folder, tmp_path
):
    case = json.dumps({**CASE, "context": document_with_fact(FACT, 3000)})
    (pack,) = evaluate(model, folder, "-p", "pack", *own_cases(tmp_path, case))["policies"]
    assert pack["stats"]["sparse_steps"] > 0 and pack["verdict"] == "not-exercised"
    assert "prefill was not exercised" in pack["reasons"][0] and "than 1024 tokens" in pack["next"]


def test_only_cases_in_which_the_policy_skipped_rows_count(model, folder, tmp_path):
    short = json.dumps({**SURE_CASE, "context": CODE})
    unanswered = json.dumps({**CASE, "context": LETTERS[:2400]})
    cases = own_cases(tmp_path, f"{short}\n{json.dumps(SURE_CASE)}\n{unanswered}")
    report = evaluate(model, folder, "-p", "skim", *cases)
    (skim,) = report["policies"]
    assert [case["dense"]["right"] for case in report["cases"]] == [True, True, False]
    assert f"in 1 context of {report['contexts'][1]['tokens']} tokens" in skim["covers"]
    assert (skim["verdict"], skim["kept"]["count"]) == ("too-few-cases", 1)
    assert "nothing in 1 more case" in skim["reasons"][-1] and "Add at least 199" in skim["next"]
    assert "only your own cases" in skim["covers"]


def test_a_ladder_stops_a_hopeless_policy_and_ends_at_the_first_that_does_not_fail(
    model, folder, tmp_path
):
    buried = {**SURE_CASE, "context": f"{LETTERS[:600]}\n\n{CODE}\n\n{LETTERS[600:1500]}"}
    asked = [{**buried, "question": f"{number}. {buried['question']}"} for number in range(8)]
    cases = own_cases(tmp_path, "\n".join(map(json.dumps, [*asked, CASE])))
    rungs = ["-p", NEWEST_ONLY, "-p", "skim,gamma=0.999", "-p", "moira"]
    report = evaluate(model, folder, *cases, "--ladder", *rungs, "--html", tmp_path / "page.html")
    assert [(own["policy"], own["verdict"], own["contexts_run"]) for own in report["policies"]] == [
        (NEWEST_ONLY, "fail", 1),
        ("skim,gamma=0.999", "too-few-cases", 2),
    ]
    stopped, went_on = report["cases"][-1]["policies"]
    assert stopped is None and went_on["right"]
    assert [own["policy"] for own in report["commands"]] == ["dense"]


def test_with_no_policy_it_ends_with_a_command_for_each_need(tiny, folder):
    lines = run(*command(tiny, folder, *TINY_PROSE)).stdout.splitlines()
    assert lines[-5] == "To use"
    assert [line.split(".")[0] for line in lines[-4::2]] == ["  The shortest wait", "  Less memory"]
    assert lines[-1] == f"    kvskim exec -p dense -- llama-server -m {tiny}"


def test_auto_gets_packs_verdict(tiny, folder):
    auto, pack = evaluate(tiny, folder, "-p", "auto", "-p", "pack", *TINY_PROSE)["policies"]
    assert auto["stats"]["sparse_steps"] and auto | {"policy": "pack"} == pack


def test_packing_behind_a_keeper_leaves_the_next_policy_its_exact_rows(tiny, folder):
    policies = ["-p", "snapkv,budget=64,recall=skim", "-p", "dense"]
    recalling, dense = evaluate(tiny, folder, *policies, *TINY_PROSE)["policies"]
    assert recalling["kl"]["mean"] > 0 == dense["kl"]["mean"]


def test_the_ladders_share_a_rung(tiny, folder):
    policies = [own["policy"] for own in evaluate(tiny, folder, *TINY_PROSE)["policies"]]
    assert policies[0] == "auto" and len(set(policies)) == len(policies)


def test_a_sliding_window_does_not_hide_why_nothing_was_skipped(tmp_path):
    model = tmp_path / "sliding.gguf"
    shape = replace(models.SHAPES["tiny-sliding"], window=100, vocabulary=260, tokenizer=True)
    models.write(shape, model)
    (skim,) = evaluate(model, tmp_path, "-p", "skim", *TINY_PROSE)["policies"]
    assert skim["verdict"] == "not-exercised" and '"flat"' in skim["reasons"][0]


def test_steps_that_pass_the_budget_evict_there(tiny, folder):
    tokens = evaluate(tiny, folder, "-p", "dense", *TINY_PROSE)["contexts"][0]["tokens"]
    (knorm,) = evaluate(tiny, folder, "-p", f"knorm,budget={tokens + 9}", *TINY_PROSE)["policies"]
    assert knorm["stats"]["decode_steps"] - knorm["stats"]["sparse_steps"] == 2 * 10


def test_times_and_memory_are_reported_unless_left_out(tiny, tmp_path):
    cases = own_cases(tmp_path, json.dumps({**CASE, "context": LETTERS[:700]}))
    options = [tiny, tmp_path, "-p", "moira", *cases]
    report = evaluate(*options, "--html", tmp_path / "page.html", timed=True)
    assert "ms per token" in Page((tmp_path / "page.html").read_text()).text
    (moira,) = report["policies"]
    assert moira["bytes_resident"] > report["dense"]["bytes_resident"], "skipping frees nothing"
    assert len(moira["times"]) == len(report["stock"]["times"]) > 1
    assert moira["ms_per_token"] > moira["times"][0]["attention_ms"] > 0
    assert moira["prefill"]["ms_per_token"] > moira["prefill"]["attention_ms"] > 0
    assert report["stock"]["prefill"]["tokens"] == report["contexts"][0]["tokens"] // 4
    assert report["dense"]["wait"] > 0 and report["dense"]["wait_restarted"] > 0
    assert moira["wait"] is None, "it goes on from dense's reading"
    (untimed,) = evaluate(*options)["policies"]
    assert untimed["times"] == [] and untimed["ms_per_token"] is None
    shutil.rmtree(tmp_path / "results")
    assert evaluate(*options, timed=True)["dense"]["wait"] is None, "the folder had the context"


def test_saved_work_is_reused_only_when_nothing_has_changed(tiny, tmp_path):
    kept = tmp_path / "kept"
    kept.mkdir(0o755)
    cases = own_cases(tmp_path, json.dumps({**CASE, "context": FACT}))

    def is_new(model, *options, **more):
        before = saved_results(kept)
        evaluate(model, kept, "-p", "moira", *cases, *options, **more)
        return saved_results(kept) != before

    for seed in (0, 1):
        models.write(models.SHAPES["tiny-text"], tmp_path / f"{seed}.gguf", seed=seed, split=True)
    first, second = sorted(tmp_path.glob("*-00001-of-00002.gguf"))
    assert first.read_bytes() == second.read_bytes()
    assert is_new(first) and is_new(second) and not is_new(first)
    assert is_new(first, "-t", "2") and is_new(first, env={"KVSKIM_KERNELS": "ref"})

    rebuilt = tmp_path / "libkvskim.so.0"
    rebuilt.write_bytes((BUILD / "lib" / rebuilt.name).read_bytes() + b"\0")
    assert is_new(first, env={"LD_LIBRARY_PATH": str(tmp_path)})
    assert not any(path.stat().st_mode & 0o077 for path in kept.rglob("*"))

    weights = tmp_path / first.name.replace("00001-", "00002-")
    line = command(first, kept, "-p", "moira", "--html", weights)
    assert "would overwrite" in refusal(*line, status=2)


def test_results_under_other_rope_factors_are_not_reused(tmp_path):
    model = tmp_path / "long-rope.gguf"
    models.write(replace(models.SHAPES["tiny-text"], long_rope_from=4096), model)
    for question, folders in (("Who?", 1), ("Who else?", 1), ("Who?" * 1100, 2)):
        cases = own_cases(tmp_path, json.dumps({**CASE, "context": FACT, "question": question}))
        evaluate(model, tmp_path / "kept", "-p", "moira", *cases)
        assert len(list(tmp_path.glob("kept/results/*"))) == folders


def test_cases_that_dense_gets_wrong_are_listed_and_not_counted(gate_run):
    wrong = [case for case in gate_run["cases"] if not case["dense"]["right"]]
    assert wrong and not any("policies" in case for case in wrong)
    assert len({case["task"] for case in gate_run["cases"]}) == 6


def test_near_ties_are_reported_and_count_only_in_the_kl_on_answers(gate_run):
    dense, bad = gate_run["policies"]
    right = [case for case in gate_run["cases"] if case.get("stock", {}).get("right")]
    near = [case for case in right if case["margin"] < 1]
    assert near and bad["kept"]["count"] == len(right) - len(near)
    assert bad["near_ties"]["right"] == len(near)
    assert bad["near_ties"]["lost"] == sum(not case["policies"][1]["right"] for case in near) > 0
    assert bad["answer_kl"]["count"] == gate_run["stock"]["answer_kl"]["count"]
    wrong = [case for case in gate_run["cases"] if not case["dense"]["right"]]
    missed = sum(case["margin"] < 1 for case in wrong)
    assert missed and dense["near_ties"] == dict(right=len(near), lost=0, wrong=missed, gained=0)


def test_the_token_that_ends_a_reply_has_no_say_in_its_margin(model, tmp_path):
    buried = f"{LETTERS[:600]}\n\n{CODE}\n\n{LETTERS[600:1500]}"
    case = {**SURE_CASE, "context": buried, "question": f"1. {SURE_CASE['question']}"}
    report = evaluate(model, tmp_path, "-p", "dense", *own_cases(tmp_path, json.dumps(case)))
    kept = (json.loads(gzip.decompress(path.read_bytes())) for path in saved_results(tmp_path))
    (dense,) = (own for own in kept if "margin" in own)
    *answer, end = (sorted(log for _, log in own)[-2:] for own in dense["predictions"])
    least = min(best - second for second, best in answer)
    assert report["cases"][0]["margin"] == pytest.approx(least, abs=1e-4)
    assert end[1] - end[0] < least


def test_even_a_one_token_answer_goes_through_the_policy(model, folder, tmp_path):
    fact = "The lighthouse keeper's boat is purple."  # far from both pages that the policy reads
    case = {
        "context": f"{LETTERS[:900]}\n\n{fact}\n\n{LETTERS[900:1800]}",
        "question": "What colour is the lighthouse keeper's boat?",
        "answers": ["purple"],
    }
    options = ["-p", NEWEST_ONLY, *own_cases(tmp_path, json.dumps(case))]
    known = evaluate(model, folder, *options)
    after = evaluate(model, folder, *options, "--order", "after")
    for report in (known, after):
        (policy,) = report["policies"]
        assert policy["stats"]["sparse_steps"] > 0
        assert policy["kept"]["count"] + policy["near_ties"]["right"] == 1
    assert after["policies"][0]["answer_kl"]["mean"] > 1
    assert after["cases"][0]["dense"]["right"] and not after["cases"][0]["policies"][0]["right"]
    steps = [report["policies"][0]["stats"]["decode_steps"] for report in (after, known)]
    assert steps[0] > 3 * steps[1]


def test_a_result_does_not_depend_on_the_cases_or_policies_before_it(model, tmp_path):
    def results(name, *options):
        report = evaluate(model, tmp_path / name, "-l", "1024", "--contexts", "1", *options)
        cases = [case for case in report["cases"] if case["task"] == "multi-key"]
        return [
            (policy["kl"], [case["policies"][i] for case in cases if "policies" in case])
            for i, policy in enumerate(report["policies"])
        ]

    evicting, more = "graphkv,budget=400", "needle-prose,multi-key,prose"
    few = results("few", "-p", "moira", "-p", evicting, "--tasks", "multi-key,prose")
    assert results("more", "-p", evicting, "-p", "moira", "--tasks", more) == few[::-1]
    assert all(kl["mean"] > 0 and cases for kl, cases in few)


def test_an_interrupted_run_goes_on_from_its_finished_cases(tiny, tmp_path):
    cases = "\n".join(json.dumps({**CASE, "question": f"Who is {i}?"}) for i in range(20))
    options = own_cases(tmp_path, cases)
    kept = tmp_path / "kept"
    line = command(tiny, kept, *options, "-p", "moira", "--json")
    with subprocess.Popen(line, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as process:
        while len(saved_results(kept)) < 4:
            assert process.poll() is None
            time.sleep(0.05)
        process.terminate()  # a background job ignores SIGINT
    before = saved_results(kept)
    cut = next(iter(before))
    cut.write_bytes(cut.read_bytes()[:-6])

    resumed = run(*line)
    after = saved_results(kept)
    assert {path for path in before if after[path] != before[path]} == {cut}
    assert len(after) > len(before)
    again = run(*line)
    assert again.stdout == resumed.stdout and saved_results(kept) == after
    assert "Context 1 of 1" in resumed.stderr and "Context 1 of 1" not in again.stderr
    assert {path.name.split("-")[0] for path in kept.iterdir()} == {"results", "kvskim"}
    assert len(list(kept.iterdir())) == 2, "the slot files are gone"


def test_a_task_is_one_short_file(model, folder):
    options = ["--add-task", ROOT / "examples" / "own_task.py", "--tasks", "own_task", "-l", "1024"]
    report = evaluate(model, folder, *options, "--contexts", "0", "-p", NEWEST_ONLY)
    assert [case["task"] for case in report["cases"]] == ["own_task"] * 8
    assert all(900 < context["tokens"] < 1024 for context in report["contexts"])
    right = [case for case in report["cases"] if case["dense"]["right"]]
    assert right and not all(case["policies"][0]["right"] for case in right)


def test_a_hybrid_model_goes_back_to_its_context(tmp_path):
    model = tmp_path / "hybrid.gguf"
    models.write(replace(models.SHAPES["tiny-kimi"], vocabulary=260, tokenizer=True), model)
    questions = [json.dumps({**CASE, "question": f"Who is {i}?"}) for i in range(3)]
    together, alone = (
        evaluate(model, tmp_path / name, "-p", "dense", *own_cases(tmp_path, text), timed=True)
        for name, text in (("together", "\n".join(questions)), ("alone", questions[-1]))
    )
    assert together["cases"][-1]["dense"] == alone["cases"][0]["dense"]
    assert together["cases"][-1]["margin"] == pytest.approx(alone["cases"][0]["margin"], abs=1e-3)
    assert [point["tokens"] for point in alone["dense"]["times"]] == [
        alone["contexts"][0]["tokens"]
    ]


def test_a_quantised_cache_reads_fewer_bytes(model, folder, tmp_path):
    options = ["-p", "dense", *own_cases(tmp_path, LINE)]
    f16, q8 = (evaluate(model, folder, *options, "--cache-type", name) for name in ("f16", "q8_0"))
    assert q8["cases"][0]["stock"]["right"] and q8["cases"][0]["policies"][0]["right"]
    f16_bytes, q8_bytes = (
        report["dense"]["stats"]["bytes_read"] / report["dense"]["stats"]["decode_steps"]
        for report in (f16, q8)
    )
    assert 0.5 < q8_bytes / f16_bytes < 0.56


def test_blank_lines_line_ends_and_a_byte_order_mark_change_nothing(tiny, folder, tmp_path):
    second = json.dumps({**CASE, "question": "Who keeps the lighthouse?"})
    clean = evaluate(tiny, folder, "-p", "moira", *own_cases(tmp_path, f"{LINE}\n{second}\n"))
    messy = f"\ufeff\r\n{LINE}\r\n \r\n\r\n{second}"
    assert evaluate(tiny, folder, "-p", "moira", *own_cases(tmp_path, messy)) == clean
    assert len(clean["cases"]) == 2 and len(clean["contexts"]) == 1


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_the_page_needs_nothing_else_and_text_stays_text(model, folder, tmp_path):
    markup = "</td><script>alert(1)</script><img src=x onerror=alert(1)>&amp;"
    case = json.dumps({**CASE, "question": markup, "answers": [markup[::-1], markup]})
    named = tmp_path / "<img src=x>.gguf"
    named.symlink_to(model)
    path = tmp_path / "report.html"
    options = ["-p", "moira", "--html", path, *own_cases(tmp_path, f"{case}\n{LINE}")]
    assert "Verdict" in run(*command(named, folder, *options)).stdout
    page = Page(path.read_text())
    assert {"svg", "path"} <= page.tags and "too-few-cases" in page.text
    assert not {"script", "img", "link"} & page.tags and not {"src", "href"} & page.attributes
    assert markup in page.text and named.name in page.text


def test_own_prose_and_squad_questions_are_used(model, folder, tmp_path):
    questions = [
        {"question": "When was it built?", "answers": [{"text": "1874", "answer_start": 28}]},
        {"question": "Who is the baker?", "answers": [], "is_impossible": True},
    ]
    squad, text = tmp_path / "squad.json", tmp_path / "prose.txt"
    paragraph = {"context": "The lighthouse was built in 1874.", "qas": questions}
    squad.write_text(json.dumps({"data": [{"paragraphs": [paragraph]}]}))
    text.write_text("All work and no play makes Jack a dull boy. " * 200)
    options = ["-l", "1024", "-p", "moira", "--squad", squad, "--text", text]
    report = evaluate(model, folder, *options, "--tasks", "squad,prose", "--contexts", "4")
    (case,) = report["cases"]
    assert case["task"] == "squad" and case["dense"]["right"]
    assert report["dense"]["perplexity"] < 1.5


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (LINE[:-1], "not valid JSON"),
        (f"{LINE}, // the keeper", "not valid JSON near ', // the keeper'; each line must be"),
        (f"[{LINE}]", "one object"),
        (json.dumps({**CASE, "answers": "Ottoline"}), '"answers" must be a list'),
        (json.dumps({**CASE, "answers": [7]}), "must be a string"),
        (json.dumps({**CASE, "answers": [" "]}), "is empty"),
        (json.dumps({"context": FACT, "answers": ["x"]}), '"question" is missing'),
        (json.dumps({**CASE, "context": "a\0b"}), "cannot hold"),
        (json.dumps({**CASE, "context": LETTERS * 5}), "the model's context holds 32768"),
        (json.dumps({**CASE, "context": LETTERS * 100}), "would take over 49152 tokens"),
    ],
    ids=range(10),
)
def test_a_malformed_case_names_its_file_and_line(model, tmp_path, line, cause):
    options = own_cases(tmp_path, f"{LINE}\n\n{line}\n")
    message = refusal(*command(model, tmp_path / "kept", "-p", "moira", *options))
    assert "cases.jsonl, line 3" in message and cause in message
    assert not (tmp_path / "kept").exists()


def test_bad_requests_are_refused_before_any_work(model, tmp_path):
    kept, squad, short = tmp_path / "kept", tmp_path / "squad.json", tmp_path / "short.txt"
    squad.write_text('{"data": [{"paragraphs": [{"context": "x"}]}]}')
    short.write_text(FACT)
    for options, status, cause in [
        (["-l", "32769"], 1, "32769 tokens, and the model's context holds 32768"),
        (["-p", "moira,gamma=2"], 2, "gamma"),
        (["--tasks", "needles"], 2, "needle-prose"),
        (["--tasks", "squad", "-l", "1024"], 2, "nothing to measure"),
        (["--order", "first"], 2, "known, after"),
        (["--cache-type", "q5"], 2, "q8_0"),
        (["--beside", "q5"], 2, "q8_0"),
        (["--beside", "q8_0,q4_0"], 2, "once for each"),
        (["-p", "kvzip"], 2, "transformers"),
        (["--sample", "32768", "-l", "1024", "--contexts", "1"], 1, "has room for"),
        (["--squad", squad, "-l", "1024"], 1, 'article 1, paragraph 1: "qas" must be a list'),
        (["--text", short], 1, "needs at least"),
        (["--text", short, "--html", short], 2, "overwrite"),
        (["--html", tmp_path / "no" / "page.html"], 1, "cannot write"),
    ]:
        assert cause in refusal(*command(model, kept, "-p", "moira", *options), status=status)
    assert not kept.exists() and short.read_text() == FACT


def test_eviction_finds_a_fact_only_when_it_knows_the_question(model, folder, tmp_path):
    document = document_with_fact(CODE, 6000)
    case = {"context": document, "question": "What is the vault's code?", "answers": ["7390214"]}
    options = ["-p", "snapkv,budget=128", "-p", "h2o,budget=128"]
    options += own_cases(tmp_path, json.dumps(case))
    known = evaluate(model, folder, *options)
    after = evaluate(model, folder, *options, "--order", "after")
    assert known["cases"][0]["policies"][0]["right"]
    assert after["cases"][0]["dense"]["right"] and not after["cases"][0]["policies"][0]["right"]
    for policy in known["policies"] + after["policies"]:
        assert policy["stats"]["sparse_steps"] == policy["stats"]["decode_steps"] > 0
        assert policy["share_read"] < 0.15
