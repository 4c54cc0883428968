import sys
from html.parser import HTMLParser

import pytest

from postrain.config import Config
from postrain.errors import PostrainError
from postrain.monitor.console import StepLines
from postrain.report.page import write_report
from postrain.store.run_folder import RunFolder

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
    assert not page.tags & {"script", "img", "link"}
    assert all(link.startswith("#") for link in page.links)
    assert page.text.count(HOSTILE.replace("\x1b", "\\x1b")) == 8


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
