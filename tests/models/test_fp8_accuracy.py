import json
import math
import shutil

import pytest
import tokenizers

from benchmarks.fp8_accuracy import main, read_texts
from latentserve.errors import ConfigError
from tests.tiny_models import Oracle

RECORDS = [{"question": "Café or tea?", "answer": "Tea.\u2028Always.", "id": 1}, {"text": "Two", "url": "x"}]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


@pytest.mark.parametrize(
    "data",
    [
        LINES.encode(),
        LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        LINES.rstrip().encode("utf-16"),
        json.dumps(RECORDS, indent=2).encode(),
    ],
)
def test_records_read_the_same_however_they_were_saved(tmp_path, data):
    (tmp_path / "data.JSONL").write_bytes(data)
    assert read_texts(tmp_path / "data.JSONL", []) == ["Café or tea?\nTea.\u2028Always.", "Two"]


@pytest.mark.parametrize(
    ("data", "fields", "message"),
    [
        (LINES.encode() + b"{oops", [], "not valid JSON.*line 3"),
        ("Café".encode("cp1252"), [], "Save it as UTF-8"),
        (LINES.encode(), ["question"], "record 2 lacks"),
    ],
)
def test_bad_data_is_explained(tmp_path, data, fields, message):
    (tmp_path / "data.jsonl").write_bytes(data)
    with pytest.raises(ConfigError, match=message):
        read_texts(tmp_path / "data.jsonl", fields)


def test_the_unquantised_perplexity_is_transformers(tiny, tmp_path, capsys):
    folder, text = shutil.copytree(tiny("v2"), tmp_path / "model"), "The quick brown fox. " * 20
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (tmp_path / "data.txt").write_text(text)
    main([str(folder), "--data", str(tmp_path / "data.txt"), "--tokens", "300", "--device", "cpu"])
    _, *buckets, total = (line.split() for line in capsys.readouterr().out.splitlines())
    assert [bucket[:2] for bucket in buckets] == [
        ["1-63", "63"],
        ["64-127", "64"],
        ["128-255", "128"],
        ["256-299", "44"],
    ]
    ids = tokenizer.encode(text).ids[:300]
    expected = math.exp(-sum(Oracle(folder).logprobs(ids[:1], ids[1:])) / 299)
    assert float(total[2]) == pytest.approx(expected, abs=0.01)
    assert 1e-5 < float(total[5]) < 1e-2  # KL
