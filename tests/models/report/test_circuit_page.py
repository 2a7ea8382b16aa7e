"""A circuit's page, and the heat map of scores by token."""

import json
import re
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from PIL import Image

import headwise as hw
from headwise_models import Circuit, Scores, Task, load
from headwise_models._report.circuit_figure import patching_figure
from headwise_models._report.circuit_sentences import enough
from headwise_models._report.diagram import Diagram
from support import ROOT, run_command

CLEAN = "When Mary and John went to the store, John gave a drink to"
CORRUPT = "When Mary and John went to the store, Mary gave a drink to"
TASK = Task(["ab, cd"], ["ab, ed"], ["q"], ["s"])


@pytest.fixture(scope="module")
def of_gpt2():
    """The example of the docs."""
    task = Task([CLEAN], [CORRUPT], [" Mary"], [" John"])
    return load("openai-community/gpt2").circuit(task, of="edges", method="integrated", top=100, sizes=[300])


def most_shared(curves, widths):
    """The largest share of a curve that lies under one other. Each is (points, 2), and runs upward."""

    def shared(thin, thick):
        (x, y), (xs, ys) = curves[thin].T, curves[thick][::-1].T
        return np.mean(np.abs(x - np.interp(y, ys, xs, np.inf, np.inf)) < widths[thick] / 2)

    return max(shared(*pair) for pair in combinations(np.argsort(widths), 2))


@pytest.mark.hub
@pytest.mark.parametrize("width", [1100, 375])
def test_no_two_edges_share_a_path_and_each_gives_its_own_score(of_gpt2, show, browser, width):
    browser.resize(width, 2400)
    page = show(of_gpt2)
    found = page.value("""[...document.querySelectorAll(".hw-link")].map((link) => {
        const step = link.getTotalLength() / 40;
        const points = Array.from({ length: 40 }, (_, i) => link.getPointAtLength(step * (i + 0.5)));
        const seen = points.map((point) => point.matrixTransform(link.getScreenCTM()))
            .map(({ x, y }) => ({ x: Math.round(x), y: Math.round(y) }));
        const own = seen.filter(({ x, y }) => document.elementFromPoint(x, y) === link);
        return [link.dataset.name, [points.map(({ x, y }) => [x, y]), +link.getAttribute("stroke-width"), own]];
    })""")
    curves, widths, reachable = zip(*dict(found).values(), strict=True)
    assert most_shared(np.array(curves), widths) < 0.35
    assert all(reachable)
    for name in ("a10.h7->logits", "a9.h9->logits", "a7.h3->logits"):
        page.call("Input.dispatchMouseEvent", type="mouseMoved", **(own := dict(found)[name][2])[len(own) // 2])
        assert page.each(".hw-tip:not([hidden])") == [f"{name}\n{of_gpt2.scores[name]:+.4f}"]
    assert page.each("[stroke-dasharray]", "dataset.name")[::-1] == [name for name, x in of_gpt2.parts if x < 0]


@pytest.mark.parametrize("seed", range(4))
def test_no_two_edges_of_a_random_circuit_share_a_path(model, seed):
    circuit, rng = model.circuit(TASK, of="edges", top=1, sizes=[]), np.random.default_rng(seed)
    names = [name for name in circuit.scores if seed or ".h" not in name]  # MLPs alone stand in one line
    parts = list(
        zip(rng.permutation(names)[:60].tolist(), np.sort(rng.lognormal(size=60))[::-1].tolist(), strict=False)
    )
    links, t = Diagram(replace(circuit, parts=parts), (8, 5)[seed % 2]).links, np.linspace(0, 1, 40)[:, None]
    weights = np.hstack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3])
    assert most_shared([weights @ link.points for link in links], [link.width for link in links]) < 0.35


@pytest.mark.hub
def test_on_a_phone_every_box_is_in_reach_and_a_pick_is_in_view(of_gpt2, show, browser):
    browser.resize(375, 667)
    page = show(of_gpt2)
    assert all(box["left"] >= 0 and box["right"] <= 375 and box["width"] > 55 for box in page.boxes(".hw-box"))
    for name in ("logits", "a9.h9", "m0", "input"):
        page.click(f".hw-box[data-name='{name}']")
        page.hover(".hw-scores h3")
        shown = f".hw-box[data-name='{name}'], .hw-scores h3, .hw-list" + ", .hw-looking .hw-text" * (name == "a9.h9")
        assert all(page.in_view(shown)), name
        page.press("Escape")
    page.click(".hw-box[data-name='logits']")
    reached = set()
    for _ in {box["y"] for box in page.boxes(".hw-box")}:
        page.press(*["ArrowLeft"] * 4)
        for _ in range(5):
            reached |= set(page.each(".hw-box:focus", "dataset.name"))
            assert page.in_view(".hw-box:focus") == [True]
            page.press("ArrowRight")
        page.press("ArrowDown")
    assert reached == set(page.each(".hw-box", "dataset.name"))


def test_a_filtered_list_starts_at_the_top_and_says_so(model, show):
    circuit = model.circuit(TASK, of="edges", top=200, sizes=[])
    page, wanted = show(circuit), [name for name, _ in circuit.parts if name.endswith("logits")]
    page.value("document.querySelector('.hw-list').scrollTop = 500")
    page.click(".hw-box[data-name='logits']")
    assert page.each(".hw-list tr:not([hidden]) th") == wanted
    assert (page.in_view(".hw-list tr:not([hidden])")[:5], len(wanted) > 12) == ([True] * 5, True)
    assert page.each(".hw-scores h3") == [f"Scores of logits (the model's output) only: {len(wanted)} of 200"]
    page.click(".hw-reset")
    assert (page.each(".hw-scores h3"), page.each("tr[hidden]")) == (["Scores"], [])


@pytest.mark.hub
def test_the_task_the_metric_the_names_and_80_percent_each_have_a_sentence(of_gpt2, show):
    page = show(of_gpt2)
    text = page.value("document.body.innerText")
    assert (page.each(".hw-task dd"), page.each(".hw-task b")) == ([CLEAN, CORRUPT], [" John", " Mary"])
    assert "The metric is the logit of “Mary” minus that of “John”: +2.00" in text
    assert "a9.h9 is head 9 of layer 9" in text
    assert 100 < int(re.search(r"80% takes about (\d+) edges", text)[1]) < 300


@pytest.fixture
def stored():
    return Circuit.from_dict(json.loads((ROOT / "tests/data/json_v1/circuit.json").read_text()))


@pytest.mark.parametrize(
    ("curve", "words"),
    [
        ({10: 0.6, 1000: 1.0}, "takes about 10[01] nodes"),
        ({1: 0.1, 2: 0.9}, "is reached by 2 nodes"),
        ({1: 0.8, 5: 0.1}, "is reached by 1 node,"),
        ({1: 0.1, 30: 0.7}, "is not reached by 30 nodes"),
    ],
)
def test_the_size_for_80_percent(stored, curve, words):
    assert re.search(words, enough(replace(stored, faithfulness=curve)))


def test_a_stored_circuit_that_does_not_know_its_task_says_what_it_can(stored, show, tmp_path):
    page = show(stored)
    assert (page.each(".hw-task dd"), "the target's logit minus" in page.each("p")[0]) == (["abc"], True)
    stored.save_png(tmp_path / "a.png")
    assert Image.open(tmp_path / "a.png").format == "PNG"


def test_the_page_tells_sides_apart_and_a_head_shows_where_it_looks(model, show, hostile):
    prompt = hostile[:60]
    circuit = model.circuit(Task([prompt], ["x" + prompt[1:]], ["q"]), of="edges", top=120, sizes=[10])
    page = show(circuit)
    sides = [name.partition("<")[2][:1] for name in page.each(".hw-link", "dataset.name")]
    strokes = page.each(".hw-link", "getAttribute('stroke')")
    assert len(set(zip(sides, strokes, strict=True))) == len(set(strokes)) == 4
    assert (page.each(".hw-looking .hw-text"), page.value("window.hacked")) == ([prompt], None)
    head = next(name for name in circuit.attention if name.startswith("a1."))
    page.click(f".hw-box[data-name='{head}']")
    stage = "layers.1.attention.weights"
    weights = model.run(prompt, read=stage)[stage][0, int(head.partition("h")[2]), -1]
    assert page.each(".hw-looking h3")[0].endswith(f"({weights.max():.0%})")
    page.press("Escape")
    assert page.each(".hw-looking h3") == ["Where a head looks"]


@pytest.mark.parametrize("of", ["layers", "nodes"])
def test_scores_by_token_are_a_heat_map(model, show, browser, of):
    scores = model.attribute(TASK, of=of, by_token=True)
    values = np.array(list(scores.values())).T
    token, part = np.unravel_index(np.abs(values).argmax(), values.shape)
    browser.resize(375, 667)
    page = show(scores)
    assert page.each("th[scope='row']") == ["0 a", "1 b", "2 ,", "3 ", "4 c → e", "5 d"]
    assert page.each("th[scope='col']") == (["0", "1", "2"] if of == "layers" else list(scores))
    tints = [re.findall(r"[\d.]+", colour) for colour in page.each("td[data-row]", "style.backgroundColor")]
    found = [{"214": 1, "67": -1}[red] * float(opacity) / 0.8 for red, _, _, opacity in tints]
    assert found == pytest.approx(values.ravel() / np.abs(values).max(), abs=0.01)
    lead = f"by {abs(values[token, part]):.3g}," if of == "nodes" else "most at “c” (token 4) in layer"
    assert lead in page.each("h2")[0]
    page.press("Tab", *["ArrowDown"] * token, *["ArrowRight"] * part)
    name = f"{list(scores)[part]} at “{scores.tokens[token]}” (token {token})"
    assert (page.each(".hw-tip"), page.in_view("td:focus")) == ([f"{name}: {values[token, part]:+.4f}"], [True])
    assert page.value("document.documentElement.scrollWidth <= innerWidth")
    assert np.allclose(patching_figure(scores, 30).axes[0].images[0].get_array(), values / np.abs(values).max())


def test_a_trace_is_headed_by_the_path_of_the_effect(model, show):
    scores = model.attribute(TASK, of="layers", by_token=True)
    values = dict(zip(scores, np.eye(6)[[1, 1, 5]] * [[2], [-1], [3]], strict=True))
    assert show(replace(scores, scores=values)).each("h2") == [
        "Patching changes the metric most at “b” (token 1) in layers 0 to 1 and “d” (token 5) in layer 2."
    ]


def test_a_large_heat_map_keeps_the_strongest_and_says_so(model, show, hostile, tmp_path):
    scores, rng = model.attribute(TASK, by_token=True), np.random.default_rng(0)
    values = {f"a{layer}.h{head}": rng.normal(size=1000) for layer in range(10) for head in range(10)}
    values["a7.h3"][900] = -50
    scores = replace(scores, model=hostile, scores=values, tokens=[hostile] * 1000, corrupt_tokens=[], target=hostile)
    page = show(scores._repr_html_())
    assert re.match(r"The metric rises most, by 50, when head 3 of layer 7 .* \(token 900\)", page.each("h2")[0])
    assert all(words in page.each(".hw-note")[0] for words in ("30 of 100 nodes", "300 of 1,000 tokens"))
    assert (len(page.each("th[scope='row']")), page.value("window.hacked")) == (300, None)
    assert show(scores, top=1).each("th[scope='col']") == ["a7.h3"]
    scores.save_png(tmp_path / "a.png")
    with pytest.raises(hw.ConfigError, match="top"):
        scores.save_html(tmp_path / "a.html", top=0)


@pytest.fixture
def run(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "task.csv").write_text('clean,corrupt,target,contrast\n"ab, cd","ab, ed",q,s\n')
    return lambda line: run_command("circuit", checkpoint, "task.csv", "--device", "numpy", *line.split())


@pytest.mark.parametrize(
    ("line", "of", "method"),
    [
        ("--by-token --of layers", "layers", "patch"),
        ("--of layers --method gradient", "layers", "gradient"),
        ("--by-token", "nodes", "relp"),
    ],
)
def test_the_command_patches_by_token(run, model, tmp_path, line, of, method):
    printed = run(f"{line} --output s.json --html s.html --png s.png").stdout
    expected = model.attribute(TASK, of=of, method=method, by_token=True)
    assert Scores.load("s.json").to_dict() == expected.to_dict() == json.loads(run(f"{line} --json").stdout)
    last = [float(cell) for cell in printed.splitlines()[-1].split()[2:]]
    assert last == pytest.approx([scores[-1] for scores in expected.values()], abs=0.01)
    assert (Image.open("s.png").format, "hw-effects" in (tmp_path / "s.html").read_text("utf-8")) == ("PNG", True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--by-token --of edges", "--by-token is for --of nodes or layers"),
        ("--by-token --size 3", "--size is for a circuit"),
        ("--of layers --top 3", "--top does not go with --of layers"),
    ],
)
def test_what_does_not_go_with_by_token_is_refused(run, line, message):
    assert ((done := run(line)).exit_code, message in done.stderr) == (2, True)
