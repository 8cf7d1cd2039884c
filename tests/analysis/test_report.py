import base64
import csv
import re
import shutil
import sys
from pathlib import Path

import pytest

from glueq.cli import main
from glueq.reports.report import write_report
from glueq.storage.run_folder import RunFolder

from support import CATCH, ROOT, train_in_process

HOSTILE = ["<script>alert(1)", '"><img src=x onerror=alert(1)>', "=1+1", "{{ 7 }}" + "long" * 30]


@pytest.fixture
def phone():
    """A page of headless Chromium, as wide as a small phone, and all that it complains of."""
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("no chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, args=["--disable-gpu", "--disable-quic"]
        )
        page = browser.new_page(viewport={"width": 360, "height": 740}, is_mobile=True)
        events = []
        for kind in ("console", "pageerror", "dialog"):
            page.on(kind, lambda event: events.append(repr(event)))
        page.on("request", lambda request: events.append(request.url))
        yield page, events
        browser.close()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows forbids such names")
def test_the_page_in_a_browser(phone, made_up_run, catch_run):
    for number, name in enumerate(HOSTILE):
        made_up_run(f"runs/{name}", [-20.7, 14.6], nn_file=f"</td>{name}", test_epsilon=number / 9)
    assert main(["report", "runs", str(catch_run), "--video-seconds", "1", "--out", "a.html"]) == 0
    page, events = phone
    address = Path("a.html").absolute().as_uri()
    page.goto(address)

    assert page.locator("script, img:not([src^='data:'])").count() == 0
    assert page.locator("#runs td:first-child").all_inner_texts() == [*sorted(HOSTILE), "catch"]
    assert "different protocols" in page.locator(".caution").first.inner_text()
    assert "1.000" in page.locator("#aggregates").inner_text()
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    widths = page.evaluate("[...document.images].map(i => i.naturalWidth && i.clientWidth)")
    assert len(widths) > 6
    assert {width for width in widths if width != 38} == {328}  # the legend's lines, and figures
    page.locator("video").evaluate("video => video.play()")
    assert page.locator("video").evaluate("video => [video.duration, video.videoHeight]") == [
        1,
        336,
    ]

    with page.expect_download() as download:
        page.locator("#runs").get_by_text("Download as CSV").click()
    rows = list(csv.DictReader(download.value.path().read_text().splitlines()))
    assert "'=1+1" in [row["run"] for row in rows]
    assert not any(cell.startswith("=") for row in rows for cell in row.values())
    assert [event for event in events if not event.startswith("data:")] == [address]


def test_runs_that_are_still_going(made_up_run):
    going = made_up_run("going", [1, 2], finished=False)
    with (going / "results.csv").open("a") as log:
        log.write("3,10,98765")
    (made_up_run("begun", [], finished=False, n_step=2) / "results.csv").unlink()
    writer = RunFolder(going)
    write_report([going, Path("begun")], Path("a.html"))
    writer.close()
    page = Path("a.html").read_text(encoding="utf-8")
    assert "2 runs had not finished" in page
    assert "98,765" not in page
    assert "No two arms have been evaluated" in page

    write_report([Path("begun")], Path("a.html"))
    assert "No episode or evaluation has ended yet" in Path("a.html").read_text(encoding="utf-8")


def test_truncated_episodes_are_marked_and_an_unusual_cap_has_no_human_score(made_up_run):
    made_up_run("whole", [-20.7, 14.6], test_frame_cap=18_000)
    made_up_run("variation", [5], game_mode=1)
    (made_up_run("short", [], test_frame_cap=1200) / "results.csv").write_text(
        "epoch,num_episodes,reward_per_epoch,capped_episodes,step,frames\n1,4,-7,3,100,400\n"
    )
    write_report(list(map(Path, ("whole", "variation", "short"))), Path("a.html"))
    page = Path("a.html").read_text(encoding="utf-8")
    assert "The frame cap truncated episodes in the last evaluation of short," in page
    table = base64.b64decode(re.search(r'"runs.csv"[^,]*,([^"]+)', page)[1]).decode()
    assert {
        row["run"]: (row["human_normalised"], row["truncated_games"])
        for row in csv.DictReader(table.splitlines())
    } == {"whole": ("1", ""), "variation": ("", ""), "short": ("", "3 of 4")}
    assert "0.388" not in page


def test_without_the_extra_the_video_is_a_gif(catch_run, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    write_report([catch_run], Path("a.html"), {"video_seconds": 1})
    assert 'src="data:image/gif;base64,R0lGOD' in Path("a.html").read_text(encoding="utf-8")


def test_a_folders_code_is_run_only_when_that_is_asked_for(capsys):
    source = (ROOT / "environment" / "tasks" / "catch.py").read_text(encoding="utf-8")
    witness = Path("imported").absolute()
    Path("own_catch.py").write_text(f"{source}\nopen({str(witness)!r}, 'w').close()\n", "utf-8")
    train_in_process(**CATCH | {"env": "own_catch.py:Catch", "epochs": 1, "run_dir": "runs/a"})
    Path("own_catch.py").unlink()  # so the kept copy, which nothing has imported, would be used
    witness.unlink()

    report = ["report", "--video-seconds", "0.5", "--out", "a.html"]
    for path in ("runs", "runs/a"):
        assert main([*report, path]) == 0
        page = Path("a.html").read_text(encoding="utf-8")
        assert "<video" not in page and "--load-code" in page
    for kind, status in (("curves", 0), ("filters", 0), ("episode", 2), ("returns", 2)):
        assert main(["plot", "runs/a", "--kind", kind]) == status
    assert "loads no code" in capsys.readouterr().err
    assert not witness.exists()

    assert main(["plot", "runs/a", "--kind", "episode", "--load-code"]) == 0
    assert witness.exists()
    assert main([*report, "runs", "--load-code"]) == 0
    assert "<video" in Path("a.html").read_text(encoding="utf-8")
