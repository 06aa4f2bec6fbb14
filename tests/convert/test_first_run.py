"""The main job, as near to the real files as can be had without their weights."""

import json

import pytest
from tokenizers import Tokenizer

import kev_convert
from kev_convert import RELEASES
from kev_mlx.protocol.encoder import Encoder
from kev_mlx.protocol.render import render_questions
from kev_mlx.protocol.request import Request
from tests.convert import real_layout, recorded
from tests.convert.rehearsal import TICKET, FirstRun
from tests.support import golden


def test_serve_with_no_model_answers_the_sdk_after_a_kill_a_503_and_a_429(hub, lora, tmp_path):
    release = RELEASES[kev_convert.default_model()]
    hub.repos[release.repo] = lora.folder, release.revision
    run = FirstRun(hub, tmp_path / "user", "--port", "0")
    answers = run.answer_after_trouble("model.safetensors-00002-of-00002.safetensors")
    expected = golden.load(dtype=None).decide(TICKET["state"], TICKET["questions"]).model_dump()["answers"]
    assert list(answers) == list(expected)
    for name, answer in answers.items():
        if answer.type == "noul":
            assert answer.noul == pytest.approx(expected[name]["noul"], abs=2e-3)
        else:
            wanted = list(expected[name]["probabilities"].values())
            assert list(answer.probabilities.values()) == pytest.approx(wanted, abs=2e-3)


def test_the_real_layout_opens_with_every_tensor_in_its_place(shared, tmp_path):
    (release, _), (base, commit) = real_layout.write_repositories(shared, tmp_path, random=False).values()
    assert (base / real_layout.SHARD).stat().st_size == real_layout.SHARD_BYTES
    checkpoint = kev_convert.open_checkpoint(str(release), base=base)
    assert checkpoint.geometry == real_layout.RELEASE.geometry
    assert checkpoint.backbone.stored.keys() == checkpoint.geometry.tensor_shapes().keys()
    assert (len(checkpoint.adapter.pairs), checkpoint.adapter.scale) == (186, 2)
    assert (checkpoint.head.base, checkpoint.head.base_revision) == (real_layout.RELEASE.base, commit)


@pytest.mark.parametrize(("tokenizer", "count"), [("kev-0.8b", 4), ("kev-0.6b", 1)])
def test_ids_and_read_out_positions_are_those_recorded_from_the_real_models(tokenizer, count, shared):
    lines = map(json.loads, (shared / "real" / "recorded-ids.jsonl").read_bytes().splitlines())
    cases = [case for case in lines if case["tokenizer"] == tokenizer]
    assert len(cases) == count
    encoder = Encoder(Tokenizer.from_str(real_layout.tokenizer_text(shared, tokenizer)))
    for case in cases:
        request = Request.parse(case["request"])
        found = recorded.positions(encoder.encode(request.state, render_questions(request.questions)))
        assert found == {key: case[key] for key in ("ids", "decide_idx", "opt_idx")}, case["name"]


@pytest.mark.parametrize("fault", [None, "other tokens", "other probabilities"])
def test_the_comparison_with_a_recording_passes_only_if_both_tokens_and_probabilities_agree(fault, hub, tmp_path):
    """Upstream's recorded answers for the golden checkpoint, laid out as the public recording is."""
    files, names = {}, ["mixed-three-types", "state-array"]
    for name in names:
        case = golden.cases("qwen35-lora")[name]
        [recording] = case["passes"]
        ids, decide, options = list(recording["state_ids"]), [], []
        for branch in recording["branches"]:
            decide.append(len(ids) + branch["decide_row"])
            options.append([len(ids) + row for row in branch["option_rows"]])
            ids += branch["ids"]
        probabilities = [branch["probabilities"] for branch in recording["branches"]]
        ids[-2] += fault == "other tokens"
        probabilities[-1][0] += 0.002 * (fault == "other probabilities")
        encoding = {"ids": ids, "decide_idx": decide, "opt_idx": options, "state_truncated": False}
        files[f"goldens/kev-0.8b/torch-fp32/{name}"] = {"encoding": encoding, "native": {"probs": probabilities}}
        files[f"fixtures/requests/{name}"] = {"request": golden.request_of(case)}
    files["goldens/kev-0.8b/torch-fp32/run"] = {"fixtures": names, "meta": {"run": f"someone/kev@{'a' * 40}"}}
    for name, content in files.items():
        (path := tmp_path / "recording" / f"{name}.json").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(content))
    hub.repos["someone/recording"] = tmp_path / "recording", "d" * 40
    url = f"{hub.url}/someone/recording/resolve/main"
    if fault:
        with pytest.raises(AssertionError, match=fault):
            recorded.check_against_recording(url, "float32")
    else:
        assert recorded.check_against_recording(url, "float32").questions >= 4
