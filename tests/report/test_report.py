import shutil

import pytest
from made_traces import GIB, MIB, Job
from playwright.sync_api import sync_playwright

from autotune import configs
from autotune.diagnosis import diagnose
from autotune.model.result import SearchResult
from autotune.outputs import report
from autotune.outputs.report.charts import pareto_front

MARKUP = "<img src=x onerror=alert(1)></pre><script>alert(2)</script>"
BROWSER_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


def candidate(config, reserved_gib, ratio, outcome="baseline", **more):
    return {
        "config": config,
        "evidence": "measured",
        "outcome": outcome,
        "peak_reserved_bytes": int(reserved_gib * GIB),
        "predicted_reserved_bytes": int(reserved_gib * GIB),
        "predicted_slowdown": 0.001,
        "efficiency": 2 / reserved_gib,
        "runs": 3,
        "time_ratio": {"estimate": ratio, "low": ratio - 0.01, "high": ratio + 0.01},
        **more,
    }


def screened(config, reserved_gib, slowdown, oom=False):
    return {
        "config": config,
        "peak_requested_bytes": 2 * GIB,
        "peak_reserved_bytes": int(reserved_gib * GIB),
        "predicted_slowdown": slowdown,
        "oom": oom,
    }


@pytest.fixture
def trace(tmp_path):
    job = Job()
    for step in range(1, 9):
        job.touch(step * 256 * MIB, source=MARKUP)
        job.step()
    return job.load(tmp_path)


@pytest.fixture
def measured(trace):
    """The result of a search on a GPU, with markup in every text that a job can supply."""
    best = candidate("backend:vmm", 2.01, 1.002, "accepted", allocator_share=0.001)
    trial = {"name": "02-confirm", "purpose": "confirm", "config": "backend:pool"}
    knob = {"backend": "vmm", "knob": "page_size", "importance": 0.7}
    return {
        "evidence": "measured",
        "name": MARKUP,
        "command": MARKUP,
        "verdict": {"kind": "bundled", "headline": "`backend:vmm` saves 7 GiB."},
        "best": best,
        "baselines": {
            "default": candidate(configs.DEFAULT, 9, 1.0),
            "expandable": candidate(configs.EXPANDABLE, 2.2, 1.004),
        },
        "finalists": [best, candidate("backend:cudaMallocAsync", 2.005, 1.2, "slow")],
        "warnings": [f"`{MARKUP}` {MARKUP}"],
        "apply": {"variables": {"AUTOTUNE_ALLOC_CONF": "backend:vmm"}, "commands": [MARKUP]},
        "diagnosis": diagnose(trace).to_json(),
        "trials": [trial | {"status": "crashed", "reason": f"Exit 1: {MARKUP}", "log": "a/log"}],
        "knobs": [knob | {"best_bytes_by_value": {"2MiB": 2 * GIB, "64MiB": 3 * GIB}}],
        "screened": [screened("backend:vmm", 2.01, 0.001), screened("backend:pool", 4, 0)],
    }


def render(result, traces):
    return report.render(SearchResult.model_validate(result).model_dump(), traces)


def test_the_report_in_a_browser(tmp_path, measured, trace):
    chromium = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    if not chromium:
        pytest.skip("needs Chromium on PATH")
    path = tmp_path / "report.html"
    path.write_text(render(measured, [trace]), encoding="utf-8")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=BROWSER_FLAGS)
        page, requested, complaints = browser.new_page(), [], []
        page.on("request", lambda request: requested.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(path.as_uri())

        assert (requested, complaints) == ([path.as_uri()], [])
        assert page.locator("img, script").count() == 0
        for section in ("verdict", "trials", "diagnosis", "apply"):
            assert MARKUP in page.inner_text(f"#{section}")
        assert page.inner_text("h1") == "backend:vmm saves 7 GiB."
        assert page.locator("h1").bounding_box()["y"] < 150
        assert "2.01 GiB" in page.inner_text("tr.won")
        assert "fits, but slow" in page.inner_text("#verdict")
        assert [chart.bounding_box()["height"] > 200 for chart in page.locator("svg").all()] == [
            True
        ] * 3
        assert "Torch's default: 9.00" in page.text_content("#memory svg")

        page.click("#speed summary")
        assert "backend:pool" in page.inner_text("#speed details")
        page.set_viewport_size({"width": 390, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_a_search_in_which_nothing_fits_has_a_report(trace):
    failed = {"evidence": "predicted", "outcome": "oom"}
    result = {
        "evidence": "predicted",
        "verdict": {"kind": "nothing_fits", "headline": "Nothing fits."},
        "best": None,
        "baselines": {
            "default": failed | {"config": configs.DEFAULT},
            "expandable": failed | {"config": configs.EXPANDABLE},
        },
        "memory_limit_bytes": 100 * MIB,
        "smallest_limit_bytes": 2 * GIB,
        "screened": [screened("backend:vmm", 1, None, oom=True)],
    }
    for traces in ([trace], []):
        page = render(result, traces)
        assert "predicted to fit in 2.00 GiB" in page
        assert ">measured<" not in page


def test_the_pareto_front_holds_what_nothing_beats():
    points = [
        screened("fast", 4, 0),
        screened("as fast, larger", 5, 0),
        screened("small", 2, 0.02),
        screened("as small, slower", 2, 0.03),
        screened("does not fit", 1, None, oom=True),
    ]
    assert [point["config"] for point in pareto_front(points)] == ["fast", "small"]
