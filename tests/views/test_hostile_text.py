import csv
import io

from msgspec.structs import replace

from gpuwb.sandbox.demo.record_factory import event_of, store_campaign
from tests.histories import Card, entry, uuid_of
from tests.views.pages import PHONE, downloaded, opened

MARKUP = """</script><img src=x onerror=alert(1)><a href="//x.invalid">link</a>"'&amp;%{x}<!--"""
TAGGED, FORMULA = "<b>n</b><br>", "=1+1"


def test_outside_text_stays_text_on_every_page(cluster_past, wb, browser, tmp_path):
    nodes = {TAGGED: [Card(0.1, driver=MARKUP), Card(), Card(), Card()], "001": [Card(driver="550.90")] * 4}
    cluster_past.campaign("before", 2, {node: [Card()] * 4 for node in nodes})
    hostile, plain = cluster_past.records("after", 1, nodes)
    first = hostile.gpus[0]
    first = replace(first, reason=MARKUP, next_step=FORMULA, gpu=replace(first.gpu, serial=MARKUP))
    hostile = replace(hostile, gpus=(first, *hostile.gpus[1:]), warnings=(MARKUP,))
    # Only a single machine can have such a name.
    store_campaign(cluster_past.history, [hostile, plain], context=None)
    cluster_past.history.add_events([replace(event_of(hostile), message=MARKUP), event_of(plain)])
    cluster_past.history.add_entries([entry("quarantined", TAGGED, 0.5, why=MARKUP)])
    documents = {
        "campaign": wb.attach("after").wait(),
        "compare": wb.compare("before", "after"),
        "fleet": wb.fleet_report(),
        "life": wb.life(uuid_of(TAGGED, 0)),
        "timeline": wb.timeline(nodes=[TAGGED, "001"]),
    }

    for name, document in documents.items():
        with opened(browser, document.report(tmp_path / "reports" / f"{name}.html"), PHONE) as page:
            # Sorting makes the page's script draw the rows again.
            for _ in range(2):
                text = page.inner_text("main")
                assert MARKUP in text, name
                assert TAGGED in text, name
                assert page.locator("main img, main a").count() == 0, name
                page.evaluate("document.querySelectorAll('.data th:first-child').forEach((th) => th.click())")
            assert "Simulated" in text, name
            assert page.evaluate("document.documentElement.scrollWidth") == PHONE, name
            if name in ("campaign", "timeline"):
                assert [tick.strip() for tick in page.locator(".ytick text").all_text_contents()[:2]] == [TAGGED, "001"]
            if name == "campaign":
                from_page = downloaded(page, page.locator("[data-name=findings]"), "CSV")
    with opened(browser, tmp_path / "reports" / "index.html") as page:
        assert page.locator("main a").count() == len(documents)

    documents["campaign"].export(tmp_path)
    for exported in (from_page, (tmp_path / "findings.csv").read_text()):
        (row,) = csv.DictReader(io.StringIO(exported))
        assert (row["reason"], row["next_step"]) == (MARKUP, f"'{FORMULA} Then test it again.")
