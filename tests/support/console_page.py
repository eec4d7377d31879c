"""Using the console's page, as a person does."""

from playwright.sync_api import expect

CHAT = "**/v1/chat/completions"
PHONE = {"viewport": {"width": 340, "height": 640}, "is_mobile": True, "has_touch": True}


def button(page, name):
    return page.get_by_role("button", name=name, exact=True).last


def send(page, text):
    """Returns the request that the page made."""
    page.get_by_label("Message").fill(text)
    return click_to_send(page, "Send")


def click_to_send(page, name):
    """Returns the request that this button made."""
    with page.expect_request(CHAT) as sent:
        button(page, name).click()
    return sent.value.post_data_json


def answer(page):
    expect(page.locator(".turn").last).to_have_attribute("aria-busy", "false")
    return page.locator(".answer").last


def contents(request):
    return [(message["role"], message["content"]) for message in request["messages"]]


PASTE = """async () => {
  const canvas = new OffscreenCanvas(3, 2);
  canvas.getContext("2d").fillRect(0, 0, 3, 2);
  await navigator.clipboard.write([new ClipboardItem({ "image/png": canvas.convertToBlob() })]);
}"""


def chat(page, *texts):
    for text in texts:
        send(page, text)
        answer(page)


def clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")


def second_tab(page):
    """Another tab of the same browser, once it can send."""
    other = page.context.new_page()
    other.goto(page.url)
    expect(button(other, "Send")).to_be_enabled()
    return other
