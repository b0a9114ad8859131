"""A conversation with a model's `@cg.serve.chat` method, through its OpenAI-compatible route."""

import json
import threading
import time
from dataclasses import dataclass, field
from typing import Any

import ipywidgets as widgets

from cortexgrid_nb.calling.transports import get_session
from cortexgrid_nb.client.deployment import Deployment
from cortexgrid_nb.errors import CortexGridError, ServiceError
from cortexgrid_nb.notebook.render import render
from cortexgrid_nb.notebook.widgets.cancellation import StoppableCall
from cortexgrid_nb.notebook.widgets.elements import TailView, TextField
from cortexgrid_nb.notebook.widgets.panel import create_row, set_visible
from cortexgrid_nb.protocol.openai import CHAT_PATH

CUT_REASONS = {"length": "cut at the token limit", "content_filter": "cut by a content filter", "stopped": "stopped"}


@dataclass
class Turn:
    question: str
    call: StoppableCall = field(default_factory=StoppableCall)
    content: str = ""
    tool_calls: dict[int, dict[str, str]] = field(default_factory=dict)
    finish_reason: str = ""
    error: str = ""
    is_finished: bool = False
    token_count: int = 0
    seconds: float = 0

    def add_event(self, event: dict[str, Any]) -> None:
        if "choices" not in event:
            raise ServiceError((event.get("error") or next(iter(event.values())))["message"])
        self.token_count = (event.get("usage") or {}).get("completion_tokens", self.token_count)
        for choice in event["choices"]:
            delta, self.finish_reason = choice["delta"], choice.get("finish_reason") or self.finish_reason
            self.content += delta.get("content") or delta.get("refusal") or ""
            for fragment in delta.get("tool_calls") or ():
                tool_call = self.tool_calls.setdefault(fragment.get("index", 0), {"name": "", "arguments": ""})
                for name in tool_call:
                    tool_call[name] += (fragment.get("function") or {}).get(name) or ""

    def format_footer(self) -> str:
        speed = f"{self.token_count / self.seconds:,.1f} tokens a second" if self.token_count and self.seconds else ""
        return ", ".join(filter(None, [CUT_REASONS.get(self.finish_reason), speed]))


class ChatBox:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._turns: list[Turn] = []
        self._reply_lock = threading.Lock()
        self._transcript = TailView()
        self._input = TextField(placeholder="Message", clears_on_submit=True, layout={"flex": "1", "width": "auto"})
        self._input.on_submit = self._send_message
        send_button = widgets.Button(description="Send", button_style="primary")
        self._stop_button, clear_button = widgets.Button(description="Stop"), widgets.Button(description="Clear")
        send_button.on_click(lambda _: self._send_message())
        self._stop_button.on_click(lambda _: self._stop_replies())
        clear_button.on_click(lambda _: self._clear_turns())
        controls = create_row(self._input, send_button, self._stop_button, clear_button)
        self.box = widgets.VBox([self._transcript, controls])
        self.box.add_class("cg-chat-box")
        set_visible(self._stop_button, False)

    def _show_turns(self) -> None:
        self._transcript.value = render("deployment.chat", self._turns)
        set_visible(self._stop_button, not all(turn.is_finished for turn in self._turns))

    def _stop_replies(self) -> None:
        for turn in self._turns:
            turn.call.stop()

    def _clear_turns(self) -> None:
        self._stop_replies()
        self._turns = []
        self._show_turns()

    def _send_message(self) -> None:
        """A message that is sent during a reply waits for it."""
        if (question := self._input.value).strip():
            self._input.value = ""
            self._turns.append(Turn(question))
            self._show_turns()
            threading.Thread(target=self._fetch_reply, args=[self._turns], daemon=True).start()

    def _fetch_reply(self, turns: list[Turn]) -> None:
        with self._reply_lock:
            index, turn = next((index, turn) for index, turn in enumerate(turns) if not turn.is_finished)
            messages = []
            for earlier in (earlier for earlier in turns[:index] if earlier.content or not earlier.error):
                messages += [{"role": "user", "content": earlier.question}]
                messages += [{"role": "assistant", "content": earlier.content}]
            messages.append({"role": "user", "content": turn.question})
            try:
                if not turn.call.run(self._stream_reply(turn, messages), self._show_turns):
                    turn.finish_reason = "stopped"
            except CortexGridError as error:
                turn.error = str(error)
            finally:
                turn.is_finished = True
                self._show_turns()

    async def _stream_reply(self, turn: Turn, messages: list[dict[str, str]]) -> None:
        import aiohttp

        url, headers = self._deployment.url + CHAT_PATH, self._deployment.headers
        request: dict[str, Any] = {"model": str(self._deployment.ref), "messages": messages, "stream": True}
        request["stream_options"] = {"include_usage": True}
        session, started_at, pending = await get_session(url), time.monotonic(), b""
        try:
            async with session.post(url, json=request, headers=headers, timeout=aiohttp.ClientTimeout()) as response:
                async for chunk in response.content.iter_any():
                    *lines, pending = (pending + chunk).split(b"\n")
                    for line in lines:
                        if line.startswith(b"data: {"):
                            turn.add_event(json.loads(line.removeprefix(b"data: ")))
        except aiohttp.ClientError as error:
            raise ServiceError(f"the reply from {url} ended early: {error}") from None
        turn.seconds = time.monotonic() - started_at
        if not response.ok and pending.startswith(b"{"):
            turn.add_event(json.loads(pending))
        if not turn.finish_reason:
            raise ServiceError(f"the reply from {url} ended early, with status {response.status}")
