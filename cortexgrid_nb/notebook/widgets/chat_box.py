"""A conversation with a model's `@cg.serve.chat` method, through its OpenAI-compatible route."""

import json
import time

import ipywidgets as widgets

from cortexgrid_nb.client.deployment import Deployment
from cortexgrid_nb.errors import CortexGridError, ServiceError
from cortexgrid_nb.notebook.render import render
from cortexgrid_nb.notebook.widgets.panel import Panel, create_row, on_enter
from cortexgrid_nb.notebook.widgets.poller import RENDER_INTERVAL_S
from cortexgrid_nb.protocol.openai import CHAT_PATH
from cortexgrid_nb.protocol.sessions import create_session, translate_connection_errors

READ_TIMEOUT_S = 600


class ChatBox:
    def __init__(self, panel: Panel, deployment: Deployment) -> None:
        self._deployment = deployment
        self._messages: list[dict[str, str]] = []
        self._transcript = widgets.HTML()
        self._input = widgets.Text(placeholder="Message", layout={"flex": "1", "width": "auto"})
        send_button = panel.create_button("Send", self._send_message, style="primary")
        on_enter(self._input, send_button)
        controls = create_row(self._input, send_button, panel.create_button("Clear", lambda: self._show_messages([])))
        self.box = widgets.VBox([self._transcript, controls])
        self.box.add_class("cg-chat-box")

    def _show_messages(self, messages: list[dict[str, str]], error: str = "") -> None:
        self._messages = messages
        self._transcript.value = render("deployment.chat", messages, error)

    def _send_message(self) -> None:
        if not self._input.value.strip():
            return
        url, previous = self._deployment.url + CHAT_PATH, self._messages
        history, reply = (
            [*previous, {"role": "user", "content": self._input.value}],
            {"role": "assistant", "content": ""},
        )
        self._input.value = ""
        self._show_messages(messages := [*history, reply])
        request, shown_at = {"model": str(self._deployment.ref), "messages": history, "stream": True}, 0.0
        error_message = ""
        try:
            with translate_connection_errors("the model", url), create_session(url) as session:
                response = session.post(
                    url, json=request, headers=self._deployment.headers, stream=True, timeout=(5, READ_TIMEOUT_S)
                )
                for line in response.iter_lines(chunk_size=None):
                    if self._messages is not messages:  # cleared
                        return
                    if (data := line.removeprefix(b"data: ")).startswith(b"{"):
                        event = json.loads(data)
                        if "choices" not in event:
                            raise ServiceError((event.get("error") or next(iter(event.values())))["message"])
                        reply["content"] += "".join(choice["delta"].get("content") or "" for choice in event["choices"])
                    if time.monotonic() > shown_at + RENDER_INTERVAL_S / 2:
                        self._show_messages(messages)
                        shown_at = time.monotonic()
                if not response.ok:
                    raise ServiceError(f"{url} responded with status {response.status_code}")
        except CortexGridError as error:
            error_message = str(error)
        finally:
            if self._messages is messages:
                self._show_messages(messages if reply["content"] else previous, error_message)
                self._input.value = self._input.value or ("" if reply["content"] else history[-1]["content"])
