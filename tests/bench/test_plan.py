import pytest

from kev_bench import contenders, plan
from kev_bench.plan import BenchOptions, make_plan
from kev_bench.workloads import WORKLOADS
from kev_mlx.errors import KevError

SHORT, ALL = ["ticket", "standard", "repeat"], list(WORKLOADS)


@pytest.fixture
def machine(monkeypatch):
    def pretend(gpu, gibibytes, pytorch=False):
        for module in (plan, contenders):
            monkeypatch.setattr(module, "on_gpu", lambda: gpu)
        monkeypatch.setattr(plan, "default_dtype", lambda: "float16" if gpu else "float32")
        monkeypatch.setattr(plan, "usable_memory", lambda: int(gibibytes * 2**30))
        monkeypatch.setattr(plan, "_is_installed", lambda name: name == "mlx-lm" or (pytorch and name == "pytorch"))

    return pretend


def models(made):
    return {model.name: (len(model.geometry.layer_types), list(model.workloads)) for model in made.models}


def generations(made):
    return [[len(model.geometry.layer_types) for model in pair] for pair in made.generations]


def test_a_cpu_runs_little_and_says_what_it_left_out(machine):
    machine(gpu=False, gibibytes=64)
    made = make_plan(BenchOptions())
    assert models(made) == {"0.8b": (4, SHORT)}
    for remedy in ("--layers all", "--sizes 4b,9b", "--workloads all", "needs PyTorch", "needs llama-bench"):
        assert any(remedy in note for note in made.notes)


def test_a_large_mac_runs_every_size_at_full_depth(machine):
    machine(gpu=True, gibibytes=48, pytorch=True)
    made = make_plan(BenchOptions())
    assert models(made) == {"0.8b": (24, ALL), "4b": (32, SHORT), "9b": (32, SHORT)}
    assert generations(made) == [[24, 28], [32, 36], [32, 36]]
    assert made.baselines == ["mlx-lm", "pytorch"]


def test_a_16_gb_mac_holds_4b_alone_but_not_beside_the_baseline(machine):
    machine(gpu=True, gibibytes=10.7)
    made = make_plan(BenchOptions())
    assert list(models(made)) == ["0.8b"] and len(made.generations) == 2
    assert sum("Left out for memory" in note for note in made.notes) == 2
    assert models(make_plan(BenchOptions(["4b"], baselines=["none"]))) == {"4b": (32, ALL)}
    with pytest.raises(KevError, match=r"4b needs 15\.\d GB"):
        make_plan(BenchOptions(["4b"]))


@pytest.mark.parametrize(
    ("layers", "expected"), [("4", [[12, 14], [8, 9]]), ("16", [[24, 28], [16, 18]]), ("400", [[24, 28], [32, 36]])]
)
def test_generations_are_cut_to_the_same_share_of_their_depths(machine, layers, expected):
    machine(gpu=False, gibibytes=64)
    assert generations(make_plan(BenchOptions(["0.8b", "4b"], layers=layers))) == expected


def test_names_may_be_repeated_or_joined_by_commas():
    options = BenchOptions(["4B, 0.8b", "4b", "8b"], ["crowd", "all"])
    assert options.sizes == ["4b", "0.8b", "8b"] and options.workloads == ["crowd", *ALL[:6], *ALL[7:]]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"sizes": ["5b"]}, "--sizes takes 0.8b, .* not '5b'"),
        ({"workloads": ["ticket,"]}, "--workloads takes ticket, .* not ''"),
        ({"baselines": ["none,mlx-lm"]}, "both none and"),
        ({"baselines": ["llama.cpp"]}, "needs llama-bench"),
        ({"baselines": ["pytorch"]}, "needs PyTorch"),
        *(({"layers": layers}, "multiple of 4") for layers in ("0", "3", "-4", "many", "")),
    ],
)
def test_bad_options_are_named(machine, given, message):
    machine(gpu=False, gibibytes=64)
    with pytest.raises(KevError, match=message):
        BenchOptions(**given)
