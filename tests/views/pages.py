"""Opening a report as its reader does, with the network blocked."""

from contextlib import contextmanager

DESKTOP, PHONE = 1280, 390


@contextmanager
def opened(browser, path, width=DESKTOP):
    """The page once its figures are drawn. On leaving, it must have asked for nothing and logged no error."""
    page = browser.new_page(viewport={"width": width, "height": 900})
    # Plotly's script alone takes many seconds to load on a busy machine.
    page.set_default_timeout(180_000)
    problem = []

    def block(route):
        problem.append(f"a request for {route.request.url}")
        route.abort()

    page.route(lambda url: not url.startswith(("file:", "blob:", "data:")), block)
    page.on("console", lambda message: message.type == "error" and problem.append(message.text))
    page.on("pageerror", lambda error: problem.append(str(error)))
    page.on("dialog", lambda dialog: (problem.append(f"a dialog: {dialog.message}"), dialog.dismiss()))
    page.goto(path.as_uri())
    for figure in page.locator(".plotly-graph-div").all():
        figure.locator(".main-svg").first.wait_for(state="attached")
    yield page
    page.close()
    assert problem == []


def downloaded(page, table, button):
    with page.expect_download() as download:
        table.get_by_role("button", name=button).click()
    return download.value.path().read_bytes().decode()
