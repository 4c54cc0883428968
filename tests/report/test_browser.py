"""The report in Chromium, with samples that are full of HTML."""

import shutil

import pytest

from postrain.config import Config
from postrain.report.page import write_report
from postrain.store.run_folder import RunFolder

HTML = '</div></details><script>document.title="run"</script><img src="x" onerror="document.title=1">"\' &amp; <b>'
CALL = {"id": "a", "type": "function", "function": {"name": "search", "arguments": {"query": HTML}}}
SETS = ("math", '"><i id=set>$x^$')


def sample(reward, **fields):
    messages = [
        {"role": "assistant", "content": "", "reasoning_content": f"Why {HTML}", "tool_calls": [CALL]},
        {"role": "tool", "content": f"Found {HTML}"},
        {"role": "assistant", "content": f"It is {reward}."},
    ]
    prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"Ask {HTML}"}]
    origin = {"source": HTML, "row": 7, "group": 0, "prompt_ids": [1], "completion_ids": [2], "finish_reason": "stop"}
    scores = {"reward": reward, "rewards": {HTML: 0.5}, "answer": [HTML], "info": {"judge/reason": f"Because {HTML}"}}
    return {"prompt": prompt, "completion": "", "messages": messages} | origin | scores | fields


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = RunFolder(tmp_path_factory.mktemp("run"))
    folder.begin(Config(), 0)
    for step in (1, 2):
        bounds = {"reward": 0.4, "reward_low": 0.2, "reward_high": 0.6}
        folder.log_metrics(step, {f"eval/{name}/{key}": step * value for name in SETS for key, value in bounds.items()})
        failed = sample(None, failure=f"Raised {HTML}")
        folder.log_samples(step, [sample(0.0), sample(step / 2), failed, sample(-1.5, finish_reason="length")])
    folder.log_eval_samples(2, [sample(0.25, set=name) for name in SETS])
    return write_report(folder.path)


@pytest.fixture
def page(browser, report):
    """The open report. It must have asked for no other file, and have met no error."""
    opened = browser.new_page()
    events = []
    opened.on("request", lambda request: events.append(request.url))
    opened.on("console", lambda message: events.append(message.text))
    opened.on("pageerror", lambda error: events.append(error))
    opened.goto(report.as_uri())
    yield opened
    assert events == [report.as_uri()]
    opened.close()


def rewards(page):
    return page.locator(".sample:visible summary b").all_inner_texts()


def test_a_sample_opens_as_a_conversation_in_which_html_stays_text(page):
    first = page.locator(".sample").first
    assert not first.locator(".turn").first.is_visible()
    first.locator("summary").click()
    assert first.locator(".role").all_inner_texts() == ["system", "user", "assistant", "tool", "assistant"]
    assert first.locator(".content").all_inner_texts() == ["Be brief.", f"Ask {HTML}", f"Found {HTML}", "It is 0.25."]
    assert first.locator(".reasoning").inner_text() == f"Why {HTML}"
    assert first.locator(".call").inner_text().startswith('search({"query": "</div></details><script>')
    facts = dict(zip(first.locator("dt").all_inner_texts(), first.locator("dd").all_inner_texts(), strict=True))
    assert facts.items() >= {HTML: "0.5", "judge/reason": f"Because {HTML}", "From": f"{HTML}, row 7, group 0"}.items()
    assert facts["Answer"].startswith('["</div>')
    assert page.title().startswith("postrain: ")
    assert (page.locator("img, i, .text b").count(), page.locator("script").count()) == (0, 1)


def test_samples_are_filtered_by_step_score_set_ending_and_text(page):
    assert rewards(page) == ["0.25", "0.25", "0", "1", "failed", "-1.5"]  # the last step
    page.get_by_label("Step").select_option("1")
    assert rewards(page) == ["0", "0.5", "failed", "-1.5"]
    page.get_by_label("Step").select_option("all")
    page.locator("[name=least]").fill("0")
    page.locator("[name=most]").fill("0.5")
    page.get_by_label("Order").select_option("best first")
    assert rewards(page) == ["0.5", "0.25", "0.25", "0", "0"]
    assert page.locator("output").inner_text() == "5 of 10 samples"
    page.locator("[name=set]").select_option(SETS[1])
    assert rewards(page) == ["0.25"]
    page.locator("form").evaluate("form => form.reset()")
    page.get_by_label("Ending").select_option("truncated")
    assert rewards(page) == ["-1.5"]
    page.get_by_label("Ending").select_option("any")
    page.locator("[name=text]").fill("raised </div>")
    assert rewards(page) == ["failed"]


def test_each_set_has_its_curve(page):
    assert page.locator("figure:has(svg) figcaption").all_inner_texts() == list(SETS)
