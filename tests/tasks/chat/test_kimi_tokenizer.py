"""Kimi's tokenizer, which comes as tiktoken.model and a class of its own, loads without that class."""

import base64
import json

import pytest
import tiktoken

from postrain.tasks.chat import tokenizer_files
from postrain.tasks.chat.tokenizer_files import load_tokenizer, stop_ids

TEXTS = ["parseHTTP's 12345!\n\n  x", "数学abc数学 DON'T", "naïve Привет 🙂 \r\n\t a"]
# Every stretch of every text is a token, so a piece is one token, and a wrong split shows.
STRETCHES = {data[i:j] for data in map(str.encode, TEXTS) for j in range(len(data) + 1) for i in range(j)}
TOKENS = sorted(STRETCHES | {bytes([byte]) for byte in range(256)}, key=lambda token: (len(token), token))
RANKS = {token: rank for rank, token in enumerate(TOKENS)}
# As published, some ids between the special tokens have no name.
SPECIAL = {"[BOS]": 0, "[EOS]": 1, "<|im_end|>": 2, "<|im_middle|>": 17, "<think>": 22, "[UNK]": 254, "[PAD]": 255}
SPECIAL = {name: len(RANKS) + offset for name, offset in SPECIAL.items()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kimi")
    (folder / "tiktoken.model").write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(t), RANKS[t]) for t in TOKENS))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('the code of the model has run')")
    settings = {
        "added_tokens_decoder": {id_: {"content": name, "special": name != "<think>"} for name, id_ in SPECIAL.items()},
        "additional_special_tokens": ["<|im_end|>", "<|im_middle|>"],
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "tokenizer_class": "TikTokenTokenizer",
    }
    settings |= {f"{role}_token": f"[{role.upper()}]" for role in ("bos", "eos", "unk", "pad")}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    config = {"model_type": "kimi_k25", "text_config": {"eos_token_id": SPECIAL["<|im_end|>"]}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_it_gives_tiktokens_ids(folder):
    pattern = "|".join(tokenizer_files._KIMI_PIECES)
    oracle = tiktoken.Encoding("kimi", pat_str=pattern, mergeable_ranks=RANKS, special_tokens=SPECIAL)
    tokenizer = load_tokenizer(folder)
    for text in (*TEXTS, "a".join(SPECIAL)):
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert ids == oracle.encode(text, allowed_special="all")
        assert tokenizer.decode(ids) == text
    assert stop_ids(folder, tokenizer) == (SPECIAL["[EOS]"], SPECIAL["<|im_end|>"])


def test_it_splits_at_chinese_at_capitals_and_after_three_digits(folder):
    tokenizer = load_tokenizer(folder)
    pieces = ["|".join(map(tokenizer.decode, tokenizer.encode(text, add_special_tokens=False))) for text in TEXTS[:2]]
    assert pieces == ["parse|HTTP's| |123|45|!\n\n| | x", "数学|abc|数学| DON'T"]
