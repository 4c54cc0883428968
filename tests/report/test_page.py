import re
import shutil
import sys
from html.parser import HTMLParser

import pytest

from postrain.config import Config
from postrain.errors import PostrainError
from postrain.monitor.console import StepLines
from postrain.report.page import write_report
from postrain.store.run_folder import RunFolder
from tests.support.stored import STORED_RUN

HOSTILE = '</div><script>alert(1)</script><img src="x">\x1b[2J'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.links = []
        self.text = ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.text += data


def test_the_page_needs_no_other_file_and_shows_html_and_escapes_as_text(tmp_path):
    folder = RunFolder(tmp_path / "<img src=x>")
    folder.begin(Config(), 0)
    folder.log_metrics(1, {"reward/mean": 0.5})
    prompts = HOSTILE, [{"role": "user", "content": HOSTILE}]
    record = {"completion": HOSTILE, "prompt_ids": [1], "completion_ids": [2], "reward": 1}
    folder.log_samples(1, [record | {"prompt": prompt} for prompt in prompts])
    page = Page(write_report(tmp_path))
    assert "svg" in page.tags
    assert not page.tags & {"img", "link"}
    assert (tmp_path / "report.html").read_text().count("<script") == 1  # the page's own
    assert all(link.startswith("#") for link in page.links)
    assert page.text.count(HOSTILE.replace("\x1b", "\\x1b")) == 8  # as prompt and completion, in short and in full


def test_a_folder_without_runs_is_refused(tmp_path):
    with pytest.raises(PostrainError, match="not the folder of a run or a sweep"):
        write_report(tmp_path)


def test_the_lowest_reward_that_a_float_can_hold_is_shown_in_a_few_digits(tmp_path, capsys):
    lowest = -sys.float_info.max
    folder = RunFolder(tmp_path)
    folder.begin(Config(), 0)
    for step, reward in enumerate((0.5, lowest), 1):
        folder.log_metrics(step, {"reward/mean": reward})
    assert "svg" in Page(write_report(tmp_path)).tags
    StepLines(2).show(2, {"reward/mean": lowest})
    assert capsys.readouterr().out == "step 2/2  reward -1.80e+308\n"


def test_a_long_run_shows_samples_from_all_over_and_all_of_a_step_on_request(tmp_path):
    folder = RunFolder(tmp_path)
    folder.begin(Config(), 0)
    record = {"prompt": "?", "completion": "long " * 40, "prompt_ids": [1], "completion_ids": [2]}
    for step in range(1, 41):
        folder.log_samples(step, [record | {"reward": number * 37 % 200} for number in range(200)])

    def shown(*steps):
        return re.findall(r'data-step="(\d+)" .* data-reward="(\d+)"', write_report(tmp_path, steps).read_text())

    assert {("1", "0"), ("1", "199"), ("40", "0"), ("40", "199")} < set(found := shown())
    assert 1500 < len(found) <= 2000
    assert "--steps" in (tmp_path / "report.html").read_text()
    assert sorted(shown(7)) == sorted(("7", str(reward)) for reward in range(200))
    with pytest.raises(PostrainError, match="no samples of step 41"):
        shown(41)


def test_a_run_of_format_1_has_its_samples_on_the_page(tmp_path):
    run = shutil.copytree(STORED_RUN, tmp_path / "run")
    stored = sum(len(path.read_text().splitlines()) for path in run.glob("samples/*"))
    assert write_report(run).read_text().count('<details class="sample"') == stored > 0
