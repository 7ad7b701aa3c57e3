"""report.html, in a real browser."""

import json
import shutil

import pytest
from marks import need
from parity_cases import HOSTILE, SIZE, edited_copy, write_set
from scenery import write_images

import hcompile
from hcompile.terminal import plain

webdriver = pytest.importorskip("selenium.webdriver")


@pytest.fixture(scope="module")
def browser():
    need("chromium", "chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in ("--headless", "--no-sandbox", "--disable-dev-shm-usage", "--host-resolver-rules=MAP * ~NOTFOUND"):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


@pytest.fixture(scope="module")
def written(tiny, tmp_path_factory):
    """A 3-bit head on a set with pictures and hostile names: the report, and its page alone in a folder."""
    folder = tmp_path_factory.mktemp("page")
    data = write_set(tiny, folder / "<i>set", 8, names=HOSTILE)
    write_images(folder / "<i>set", [f"{k}.png" for k in range(8)], SIZE)
    options = {"activation": "gelu", "weight_bits": 3, "heads": "integer,onnx", "images": folder / "<i>set"}
    report = hcompile.verify_head(tiny / "model.pt", folder / "out", **data, **options)
    return report.sets[0], (folder / "out/report.html").rename(tmp_path_factory.mktemp("alone") / "report.html")


def show(browser, page, width=1280):
    metrics = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    browser.get(page.as_uri())
    for summary in select(browser, "details:not([open]) summary"):
        summary.click()
    assert browser.get_log("browser") == []


def select(parent, selector):
    return parent.find_elements("css selector", selector)


def cells(browser, table):
    script = (
        "return [...document.querySelectorAll(arguments[0])].map(row => [...row.cells].map(cell => cell.innerText))"
    )
    return browser.execute_script(script, f"{table} tbody tr")


@pytest.mark.slow
def test_the_page_shows_the_reports_figures(browser, written):
    report, page = written
    show(browser, page)
    assert select(browser, "#verdict")[0].text == report.verdict == "fail"
    assert cells(browser, ".coco") == [
        [name, *("-" if value < 0 else f"{100 * value:.2f}" for value in head.coco.values())]
        for name, head in report.heads.items()
    ]
    assert [len(row) for row in cells(browser, ".coco")] == [13] * 3
    changes = [float(row[-1]) for row in cells(browser, ".classes")]
    assert changes == sorted(changes) and changes[0] < 0
    assert len(select(browser, ".limits .fail")) == sum(not each.met for each in report.heads["onnx"].limits) > 0
    assert len(select(browser, ".plot .columns div")) == len(HOSTILE)


@pytest.mark.slow
def test_the_interval_is_drawn_to_scale(browser, written):
    report, page = written
    show(browser, page)
    found = report.heads["integer"].interval
    bar, zero, limit = (select(browser, f".interval {each}")[0].rect for each in (".fill", ".mark", ".limit"))
    unit = bar["width"] / (found.high - found.low)
    assert [bar["x"] - zero["x"], limit["x"] - zero["x"]] == pytest.approx([found.low * unit, -0.01 * unit], abs=1.5)


@pytest.mark.slow
def test_pictures_lie_side_by_side_and_need_no_other_file(browser, written):
    show(browser, written[1])
    groups = select(browser, ".panels")
    assert len(groups) == 6
    assert [each.text for each in select(groups[0], "figcaption")] == ["labels", "float", "integer = onnx"]
    assert len({each.rect["y"] for each in select(groups[0], "svg")}) == 1
    assert select(groups[0], "rect.differs")
    decode = """const [element, done] = arguments, image = new Image();
                image.src = element.href.baseVal; image.decode().then(() => done([image.width, image.height]))"""
    assert browser.execute_async_script(decode, select(groups[0], "image")[0]) == list(SIZE)
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0


@pytest.mark.slow
def test_hostile_names_stay_text(browser, written):
    show(browser, written[1])
    assert browser.title == "Parity: fail" and not select(browser, "script, img, i, [onerror]")
    assert "<i>set" in select(browser, "h2")[0].text
    assert {row[0] for row in cells(browser, ".classes")} <= set(map(plain, HOSTILE))
    titles = [each.get_attribute("title").rpartition(":")[0] for each in select(browser, ".columns div")]
    assert titles == [plain(name) for name in HOSTILE]


@pytest.mark.slow
def test_a_phone_needs_no_sideways_scrolling(browser, written):
    show(browser, written[1], width=375)
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 375


@pytest.mark.slow
def test_several_sets_without_labels_and_with_a_target_that_differs(browser, tiny, tmp_path):
    head = edited_copy(tiny / "onnx", tmp_path / "head")
    hcompile.verify_head(head, tmp_path / "out", features=[tiny / "features.npy"] * 2, limit=3)
    show(browser, tmp_path / "out/report.html")
    assert [row[-1] for row in cells(browser, ".domains")] == ["fail", "fail"]
    assert len(select(browser, ".limits")) == 4 and not select(browser, ".coco, .interval")


def test_a_file_name_cannot_pull_in_a_picture_from_elsewhere(tiny, tmp_path):
    data = write_set(tiny, tmp_path / "set", 2)
    truth = json.loads(data["annotations"].read_text())
    write_images(tmp_path, ["private.png"], SIZE)
    truth["images"][0]["file_name"], truth["images"][1]["file_name"] = "../private.png", str(tmp_path / "private.png")
    data["annotations"].write_text(json.dumps(truth))
    hcompile.verify_head(tiny / "onnx", tmp_path / "out", **data, images=tmp_path / "set")
    page = (tmp_path / "out/report.html").read_text()
    assert "../private.png" in page and "data:image" not in page
