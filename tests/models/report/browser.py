"""Drives headless Chromium through its DevTools protocol, on a pair of pipes."""

import base64
import json
import os
import select
import subprocess

_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--remote-debugging-pipe",
)
_CODES = {"Tab": 9, "Enter": 13, "Escape": 27, " ": 32, "End": 35, "ArrowLeft": 37, "ArrowRight": 39, "ArrowDown": 40}
_TEXTS = {"Enter": "\r", " ": " "}


class Browser:
    """One tab. `events` holds what it has reported since the last `open`."""

    def __init__(self, program, profile):
        flags = [*_FLAGS, f"--user-data-dir={profile}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
        # Chromium reads commands from descriptor 3, and answers on 4.
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", program, *flags]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self._unread, self._sent, self._session, self.events = b"", 0, {}, []
        tab = self.call("Target.createTarget", url="about:blank")["targetId"]
        self._session = {"sessionId": self.call("Target.attachToTarget", targetId=tab, flatten=True)["sessionId"]}
        for domain in ("Page", "Runtime", "Network", "Log"):
            self.call(f"{domain}.enable")
        self.resize(1100, 900)

    def close(self):
        self._process.stdin.close()  # Chromium leaves when its pipe closes
        self._process.wait(60)
        self._process.stdout.close()

    def call(self, method, **params):
        self._sent += 1
        command = {"id": self._sent, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(command).encode() + b"\0")
        while (message := self._read()).get("id") != self._sent:
            pass
        assert "error" not in message, message
        return message["result"]

    def resize(self, width, height):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)

    def open(self, path):
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri())
        self.wait_for("Page.loadEventFired")

    def wait_for(self, method):
        while not self.reported(method):
            self._read()

    def reported(self, method):
        return [event["params"] for event in self.events if event["method"] == method]

    def value(self, expression):
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def each(self, selector, member="textContent"):
        return self.value(f"[...document.querySelectorAll({json.dumps(selector)})].map((node) => node.{member})")

    def boxes(self, selector):
        return self.each(selector, "getBoundingClientRect().toJSON()")

    def in_view(self, selector):
        """For each element, whether it lies in the window, and nothing covers or cuts off its middle."""
        return self.value(f"""[...document.querySelectorAll({json.dumps(selector)})].map((node) => {{
            const {{ left, right, top, bottom }} = node.getClientRects()[0] ?? {{}};
            const isInside = left >= 0 && right <= innerWidth && top >= -1 && bottom <= innerHeight + 1;
            return isInside && node.contains(document.elementFromPoint((left + right) / 2, (top + bottom) / 2));
        }})""")

    def settle(self):
        self.value("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(() => setTimeout(done))))")

    def hover(self, selector, index=0, at=None):
        """Move the mouse to the middle of an element, or to the point `at` from its top left corner."""
        node = f"document.querySelectorAll({json.dumps(selector)})[{index}]"
        box = self.value(f"{node}.scrollIntoView({{block: 'nearest'}}), {node}.getClientRects()[0].toJSON()")
        across, down = at or (box["width"] / 2, box["height"] / 2)
        point = {"x": box["x"] + across, "y": box["y"] + down}
        self.call("Input.dispatchMouseEvent", type="mouseMoved", **point)
        return point

    def click(self, selector, index=0, at=None):
        point = self.hover(selector, index, at)
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **point)

    def press(self, *keys):
        """With its code and text, a key also does what the browser would do by default."""
        for key in keys:
            text = {"text": _TEXTS[key]} if key in _TEXTS else {}
            for kind in ("keyDown", "keyUp"):
                self.call("Input.dispatchKeyEvent", type=kind, key=key, windowsVirtualKeyCode=_CODES[key], **text)

    def theme(self, name):
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": name}])

    def screenshot(self):
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])

    def _read(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], 120)[0], "Chromium does not answer"
            chunk = self._process.stdout.read(1 << 20)
            assert chunk, "Chromium has stopped"
            self._unread += chunk
        line, _, self._unread = self._unread.partition(b"\0")
        message = json.loads(line)
        if "method" in message:
            self.events.append(message)
        return message
