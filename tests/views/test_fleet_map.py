"""The map of the fleet by rack."""

from tests.views.pages import opened


def test_the_one_bad_gpu_is_marked_in_its_rack_and_opens(wb, node, browser, tmp_path):
    sound, faulty = node(labels={"rack": "r1"}), node(labels={"rack": "r2"}, faults={1: "stuck-bit"})
    node(labels={"rack": "r3"})
    wb.test("mem", nodes=[sound, faulty]).wait()

    with opened(browser, wb.fleet_report().report(tmp_path / "fleet.html")) as page:
        titles = [rack.get_attribute("title") for rack in page.locator(".map .rack").all()]
        assert titles == ["r1: 2 GPUs, all passed", "r2: 2 GPUs", "r3: 2 GPUs, 2 untested"]
        (mark,) = page.locator(".map summary").all()
        assert not page.locator(".map .popup").is_visible()
        mark.click()
        said = page.locator(".map .popup").inner_text()
    assert f"{faulty}, GPU 1. " in said
    assert "Faulty memory" in said
    assert f"gpuwb quarantine {faulty}" in said
