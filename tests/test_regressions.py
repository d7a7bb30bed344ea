"""Fixed cases for random_use.py, each of which has shown a fault. Stock is compared throughout."""

import math
import random
from contextlib import suppress

import pytest
import random_use
from random_use import LONG, PACK, Case, Program, StockFailed, rms, started


@pytest.fixture
def play(random_model):
    def start(level, model, steps, policies=("dense", PACK), **setup):
        return started(Case(level, model, steps, policies, **setup), random_model)

    return start


def test_keys_from_the_prompt_cache_survive_a_shift_that_copies_them(play):
    steps = [("prompt", 0, 800), ("prompt", 1, 800), ("cut", 1, 0.6, 30)]
    with play("Server", "copied-shift", steps) as servers:
        assert servers.play("cut", 0, 0.6, 30)["cached"][0] > 700
        servers.play("generate", 0, 2)


def test_stock_restores_a_slot_with_its_draft_state(play):
    steps = [("prompt", 0, 600), ("save", 0, 0), ("erase", 0), ("restore", 0, 0, 0, "kvskim")]
    with play("Server", "plain", steps, drafts="draft-simple") as servers:
        for program in servers.programs:
            assert "restored the draft state" in program.log.read_text()


def test_a_flipped_bit_in_a_drafts_state_is_handled_as_in_stock(play):
    """Most are in the first bytes, where a format has its counts. Stock aborts on some."""
    draw, survived = random.Random(0), 0
    bits = [*range(0, 8 * 128, 13), *draw.choices(range(8 * 200_000), k=20)]
    steps = [("prompt", 0, 600), ("save", 0, 0)]
    while bits:
        with (
            suppress(StockFailed),
            play("Server", "plain", steps, (PACK,), drafts="draft-simple") as servers,
        ):
            path = servers.folder / servers.file_of(servers.programs[-1], 0, "own")
            whole = path.read_bytes()
            state = whole.rindex(b"SDFT") + 16  # after llama-server's version and length
            for bit in iter(lambda: bits.pop() if bits else None, None):
                damaged = bytearray(whole)
                damaged[state + bit // 8] ^= 1 << bit % 8
                path.write_bytes(damaged)
                servers.play("restore", 0, 0, 0, "kvskim")
                survived += 1
    assert survived > 50


def test_the_prompt_cache_is_packed_under_any_name(play, tmp_path, monkeypatch):
    (tmp_path / "llama").symlink_to(random_use.SERVER)
    monkeypatch.setattr(random_use, "SERVER", tmp_path / "llama")
    with play("Server", "plain", [], (PACK,), context=LONG) as servers:
        held = []
        for i in range(7):
            servers.ask(0, servers.letters(3000, i), id_slot=0)
            held.append(servers.each(Program.anonymous_bytes))
        assert servers.ask(0, servers.letters(3000, 1), id_slot=0)["cached"] == [3000]
    stock, packed = (after - before for before, after in zip(held[1], held[-1], strict=True))
    assert packed < 0.7 * stock


def test_the_prompt_cache_restores_a_cache_that_has_another_reader(play):
    with play("Server", "other-reader", [("prompt", 0, 600), ("prompt", 1, 600)]) as servers:
        assert servers.play("generate", 0, 2)["cached"][0] >= 600


@pytest.mark.parametrize("policy", ["auto", "skim"])
def test_a_policy_applies_to_layers_that_share_a_cache(play, policy):
    steps = [("prompt", 0, 4200), ("prompt", 1, 300), ("generate", 8), ("mix", 1, 40)]
    with play(
        "Library", "shared-layers", steps, (policy,), context=LONG, quantised=policy == "auto"
    ) as programs:
        ours = programs.programs[-1]
        assert set(ours.stats["fallbacks"]) <= {"short", "flat"} and ours.stats["sparse_steps"]
        assert "ALiBi" not in ours.log.read_text()


def test_auto_skims_the_rows_that_a_shift_copies_so_that_no_error_grows(play, monkeypatch):
    two_layers = math.sqrt(2) * random_use.TOLERANCES["pack"]
    monkeypatch.setitem(random_use.TOLERANCES, "pack", two_layers)

    def shift(_):
        return [("shift", 0, 0.01, 3), ("prompt", 0, 3)]

    steps = [("prompt", 0, 4200), *shift(0)]
    with play("Library", "copied-shift", steps, ("auto",), context=LONG) as programs:
        ours = programs.programs[-1]
        assert error_growth(programs, shift, 10) < 1.25
        programs.play("generate", 4)
        assert ours.stats["sparse_steps"] and set(ours.stats["fallbacks"]) <= {"flat"}
        assert ours.stats["bytes_resident"] > 4200 * 2 * 2 * 2 * 64 * 2


def test_a_growing_prefix_costs_what_it_would_if_read_at_once(play):
    def costs(steps):
        with play("Library", "plain", [*steps, ("prompt", 0, 250)], (PACK,)) as programs:
            ours = programs.programs[-1]
            before = ours.stats["bytes_read"]
            programs.play("generate", 1)
            return ours.stats["bytes_resident"], ours.stats["bytes_read"] - before

    typed = costs([("prompt", 0, 300), *[("prompt", 0, 252), ("roll_back", 0, 250)] * 100])
    for cost, least in zip(typed, costs([("prompt", 0, 500)]), strict=True):
        assert cost < 1.25 * least


def error_growth(programs, steps, times):
    """The error of a reply that is taken back, as a multiple of that before the steps."""

    def error():
        programs.decode((0, 32, 32))
        programs.roll_back(0, 32)
        return rms(programs.programs[-1].errors[-32:])

    before = error()
    for i in range(times):
        for step in steps(i):
            programs.play(*step)
    return error() / before


@pytest.mark.parametrize("model", ["yarn", "longrope"])
def test_rows_stay_packed_through_scaled_shifts(play, model):
    with play("Library", model, [("prompt", 0, 900), ("prompt", 1, 900)]) as programs:
        growth = error_growth(programs, lambda _: [("shift", 0, 0.1, 3), ("prompt", 0, 3)], 30)
        assert growth < 1.75  # llama.cpp itself makes each of two layers' logits 16% larger
        _, dense, packed = (program.stats.get("bytes_resident") for program in programs.programs)
        assert packed < 0.65 * dense


def test_the_error_stays_bounded_through_shifts_and_restores(play):
    def steps(i):
        latest = (i + 0.5) / (i + 1)
        shift = [("shift", 0, 0.1, 3), ("prompt", 0, 3)]
        return [*shift, ("save", 0, True), ("restore", 0, latest, "own"), ("prompt", 0, 1)]

    with play("Library", "plain", [("prompt", 0, 900)]) as programs:
        assert error_growth(programs, steps, 20) < 2.5  # a restored row's step may be twice as wide


@pytest.mark.parametrize(
    ("unified", "removal"),
    [
        (True, ("roll_back", 1, 4000)),
        (False, ("roll_back", 1, 4000)),
        (True, ("keep", 0)),
        (False, ("clear", False)),
    ],
)
def test_freed_cells_give_their_memory_back(play, unified, removal):
    steps = [("prompt", 0, 300), ("prompt", 1, 4100)]
    with play("Library", "plain", steps, (PACK,), unified=unified, context=LONG) as both:
        pack = both.programs[1]
        held, taken = pack.stats["bytes_resident"], pack.anonymous_bytes()
        both.play(*removal)
        assert pack.stats["bytes_resident"] < 0.25 * held
        assert taken - pack.anonymous_bytes() > 0.6 * held
        for step in (("generate", 4), ("prompt", 1, 900), ("shift", 1, 0.5, 70), ("generate", 4)):
            both.play(*step)


def test_a_stream_that_is_still_to_be_copied_keeps_its_rows(play):
    steps = [("prompt", 0, 900), ("copy", 0, 1, 0), ("roll_back", 0, 900), ("generate", 6)]
    with play("Library", "plain", steps, (PACK,), unified=False) as both:
        assert both.ends[1] == 906


def test_large_logits_stay_within_the_tolerance(play):
    """Named key bits are kept to, so this is of the default."""
    steps = [("prompt", 0, 900), ("generate", 60)]
    with play("Library", "large-logits", steps, ("pack",)) as programs:
        assert rms(programs.programs[-1].errors) < random_use.TOLERANCES[PACK]


@pytest.mark.parametrize(
    ("model", "writer", "least_held", "most_held"),
    [("deep", "own", 0.5, 0.53), ("deep", "stock", 0.5, 0.69), ("deep-mla", "own", 0.4, 0.52)],
)
def test_a_restore_never_holds_the_whole_cache(play, model, writer, least_held, most_held):
    """All keys come before any value, so it holds half, or if they must wait for queries, the coded
    values too. To that come the layer that is being packed, and llama.cpp's buffer of half a layer.
    MLA holds its codes, its exact rows and one more layer.
    """
    tokens, policy = 3000, "auto" if model == "deep" else "pack"
    whole = tokens * 16 * 512 * 2
    steps = [("prompt", 0, tokens), ("generate", 1), ("save", 0, True)]
    with play("Library", model, steps, (policy,), context=LONG) as programs:
        ours = programs.programs[-1]
        read_at_once = ours.anonymous_bytes()
        programs.play("clear", True)
        if writer == "stock":  # or it could be the whole state, with other sequences among its rows
            programs.play("prompt", 1, 1)
        (ours.proc() / "clear_refs").write_text("5")  # which resets the peak
        empty = ours.status_bytes("VmRSS")
        programs.play("restore", 0, 0, writer)
        peak = (ours.status_bytes("VmHWM") - empty) / whole
        programs.play("prompt", 0, 32)
        more = (ours.anonymous_bytes() - read_at_once) / whole
    print(f"Of the f16 cache: {peak:.0%} at the peak, and then {more:+.1%} on one read at once")
    assert least_held < peak < most_held + 1.5 / 16 and more < 0.04


@pytest.mark.parametrize("writer", ["own", "stock"])
def test_restored_keys_get_the_bits_that_large_logits_need(play, writer):
    steps = [("prompt", 0, 900), ("save", 0, True), ("restore", 0, 0, writer), ("generate", 60)]
    with play("Library", "large-logits", steps, ("auto",)) as programs:
        assert rms(programs.programs[-1].errors) < random_use.TOLERANCES[PACK]


@pytest.mark.parametrize("scorer", ["snapkv", "h2o", "expected", "streaming"])
def test_recall_frees_memory_with_no_archive(play, scorer, monkeypatch):
    policy = f"{scorer},budget=64,recall=skim"
    monkeypatch.setitem(random_use.TOLERANCES, policy, math.inf)  # sixteen layers amplify any error
    tokens = 2000
    whole = tokens * 16 * 2 * 4 * 64 * 2
    with play("Library", "deep", [("prompt", 0, tokens)], (policy,), context=LONG) as programs:
        ours = programs.programs[-1]
        with_every_row = ours.anonymous_bytes()
        for _ in range(2):  # the second turn's prompt meets packed rows
            programs.play("generate", 3)
            freed = (with_every_row - ours.anonymous_bytes()) / whole
            print(f"{scorer} frees {freed:.0%} of the f16 cache")
            assert freed > 0.45
            programs.play("prompt", 0, 40)
