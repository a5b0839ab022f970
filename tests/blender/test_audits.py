"""Audits on the engine, against stock transformers."""

from dataclasses import replace

import pytest
import torch

from blender.engine.auditor import AuditOrder, Served
from blender.method.divergence import Likeliest
from blender.method.verdict import Comparison
from blender.prompt import Needs
from blender.settings import BlendSettings
from storage.document import Document
from storage.keys import Scope
from tests.support import tiny
from tests.support.engines import BLEND, FULL, Loop, ask, blocks
from tests.support.rig import Rig


def audited(loop, prompt, settings=BLEND, milder=None, tokens=40):
    """Answers it, and returns the request and a list that will get its audit."""
    request, audits = ask(prompt, settings, tokens), []
    request.audit = AuditOrder(audits.append, milder)
    loop.add(request)
    loop.drain()
    return request, audits


def spend_spare_time(loop):
    steps = 0
    while loop.scheduler.auditor.waiting:
        if loop.has_spare_work:
            loop.spare_step()
            steps += 1
    return steps


@pytest.fixture
def rig(llama, tmp_path):
    (made := Rig(llama, tmp_path)).store()
    return made


@pytest.mark.parametrize("variant", ["llama", "gemma3"])
def test_an_audits_kl_is_that_from_stock_along_the_served_answer(model_folder, tmp_path, variant, monkeypatch):
    monkeypatch.setattr("blender.engine.request.LIKELIEST", 704)
    (rig := Rig(model_folder(variant), tmp_path)).store()
    request, audits = audited(loop := Loop(rig), prompt := rig.prompt())
    spend_spare_time(loop)
    answer, served = request.listener.tokens[0], torch.stack(request.listener.logits[0])
    exact = tiny.load_stock(model_folder(variant))(torch.tensor([[*prompt.tokens, *answer[:-1]]])).logits[0, -40:]
    kl = torch.distributions.kl_divergence(*(torch.distributions.Categorical(logits=x) for x in (exact, served)))
    assert [(one.answer_tokens, one.served.kl) for one in audits] == [(40, pytest.approx(float(kl.mean()), rel=1e-2))]
    loop.scheduler.forget("default")
    assert rig.runtime.pool.free == rig.runtime.pool.blocks


def test_an_exact_answer_is_not_audited_unless_a_milder_blend_is_to_be_tried_on_it(rig):
    loop, found = Loop(rig), {}
    audited(loop, rig.prompt(), FULL)
    assert not loop.has_spare_work
    for ratio in (0.05, 0.9):
        _, audits = audited(loop, rig.prompt(), FULL, BlendSettings("blend", ratio, prefix_cache=False))
        spend_spare_time(loop)
        assert audits[0].served is None
        found[ratio] = audits[0].milder.kl
    assert found[0.05] > 3 * found[0.9] > 0


def test_an_audit_starts_from_exact_kv_in_the_prefix_cache_and_goes_on_after_a_request(rig):
    loop, prompt = Loop(rig), rig.prompt()
    _, first = audited(loop, prompt)
    whole = spend_spare_time(loop)
    _, paused = audited(loop, prompt)
    for _ in range(6):
        loop.spare_step()
    loop.add(ask(rig.prompt([], system=None)))
    assert not loop.has_spare_work
    loop.drain()
    assert spend_spare_time(loop) == whole - 6
    audited(loop, prompt, FULL)
    _, cached = audited(loop, prompt, replace(BLEND, prefix_cache=False))
    assert spend_spare_time(loop) < whole - 4
    assert [one.served.kl for one in paused + cached] == pytest.approx([first[0].served.kl] * 2, rel=1e-2)


def test_a_request_takes_the_blocks_of_a_paused_audit(llama, tmp_path):
    needed = -(-len(Rig(llama, tmp_path).prompt().tokens) // 64)
    (rig := Rig(llama, tmp_path, pool=blocks(Rig(llama, tmp_path), needed + 4))).store()
    _, audits = audited(loop := Loop(rig), rig.prompt())
    while rig.runtime.pool.in_sequences.sum() < needed:
        loop.spare_step()
    loop.add(other := ask(rig.prompt(system="Be thorough.")))
    loop.drain()
    assert (other.listener.error, len(other.listener.tokens[0]), audits) == (None, 20, [])
    spend_spare_time(loop)
    assert len(audits) == 1


def test_few_prompts_wait_a_busy_tenant_pushes_out_only_its_own_and_a_delete_takes_them(rig, monkeypatch):
    monkeypatch.setattr("blender.engine.auditor._MOST_WAITING", 4)
    loop, quiet = Loop(rig), Scope("quiet")
    rig.store(scope=quiet)
    _, kept = audited(loop, rig.prompt(scope=quiet), tokens=2)
    lost = [audited(loop, rig.prompt(), tokens=2)[1] for _ in range(6)]
    assert len(loop.scheduler.auditor.waiting) == 4
    loop.spare_step()
    under_way = ask(rig.prompt(), BLEND)
    under_way.audit = AuditOrder(pytest.fail)
    loop.add(under_way)
    loop.scheduler.forget("default")
    loop.drain()
    spend_spare_time(loop)
    assert (len(kept), any(lost)) == (1, False)


@pytest.mark.parametrize(
    ("blended", "exact", "chosen", "disagrees"),
    [
        ([0.9, 0.05, 0.05], [0.1, 0.8, 0.1], 0, True),
        ([0.5, 0.45, 0.05], [0.45, 0.5, 0.05], 0, False),
        ([0.99, 0.005, 0.005], [0.6, 0.2, 0.2], 0, False),
        ([0.9, 0.09, 0.01], [0.9, 0.0999, 0.0001], 2, False),
    ],
    ids=["another figure", "a near tie", "less sure", "drawn by chance"],
)
def test_only_a_clear_disagreement_counts(blended, exact, chosen, disagrees):
    comparison = Comparison(Likeliest.of(torch.tensor([blended]).log(), 2), torch.tensor([chosen]))
    comparison.add(torch.tensor([exact]).log())
    assert (comparison.verdict([True]).disagrees, comparison.verdict([False]).disagrees) == (disagrees, False)


LEASES = [
    Document(f"{name} has a lease that runs for a year. The rent is {410 + n} crowns.")
    for n, name in enumerate(["Ashby", "Colt", "Dunmore", "Elgin", "Fenwick", "Garth"])
]


def verdict_on(rig, prompt, answer):
    """Of an answer that a blend was sure of."""
    logits = 30 * torch.nn.functional.one_hot(torch.tensor(answer), len(rig.model.embedding)).float()
    loop, audits = Loop(rig), []
    loop.scheduler.auditor.add(Served(prompt, answer, Likeliest.of(logits, 8), AuditOrder(audits.append)))
    spend_spare_time(loop)
    return audits[0]


def test_a_wrong_figure_is_caught_whichever_record_the_planner_chose(rig):
    prompt = rig.prompt(LEASES, question="What does Dunmore pay?")
    answer = rig.model.tokenizer.encode("The rent is 413 crowns.").ids
    choices = [Needs(), *(Needs((span.positions,), alike=True) for span in prompt.spans[2:4])]
    audits = [verdict_on(rig, replace(prompt, needs=needs), answer) for needs in choices]
    assert (audits[0].alike, audits[0].served.disagrees) == (True, True)
    assert audits == audits[:1] * 3


def test_among_look_alikes_a_disagreement_counts_only_if_exact_prefill_holds_to_its_token_in_another_order(rig, llama):
    stock, found = tiny.load_stock(llama), set()
    for question in ("Why?", "Who?", "What does Elgin pay?", "And Colt", "The rent of Garth?", "How long?", "Ashby"):
        for leases in (LEASES, LEASES[::-1]):
            prompts = [rig.prompt(order, question=question) for order in (leases, leases[3:] + leases[:3])]
            first, second = (stock(torch.tensor([prompt.tokens])).logits[0, -1] for prompt in prompts)
            holds = bool(first.argmax() == second.argmax())
            assert verdict_on(rig, prompts[0], [int(first.argmin())]).served.disagrees == holds
            found.add(holds)
    assert found == {True, False}


def test_a_server_that_is_never_idle_makes_an_audit_once_it_is_overdue(rig, monkeypatch):
    _, audits = audited(loop := Loop(rig), rig.prompt(), tokens=2)

    def stay_busy(steps):
        for _ in range(steps):
            if len(loop.scheduler.queue.requests()) < 2:
                loop.add(ask(rig.prompt([], system=None), FULL, 50))
            loop.step()
            if audits:
                return

    stay_busy(200)
    assert not audits
    monkeypatch.setattr("blender.engine.auditor._PATIENCE_SECONDS", 0)
    stay_busy(100_000)
    assert len(audits) == 1
