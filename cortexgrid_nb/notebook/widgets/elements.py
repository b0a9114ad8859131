"""The widgets that ipywidgets lacks. Each has its front end in `static/`."""

import tempfile
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import Any

from anywidget import AnyWidget
from traitlets import Bool, Dict, Int, Unicode, observe

from cortexgrid_nb.errors import InvalidRequest
from cortexgrid_nb.protocol.codec import MAX_REQUEST_BYTES
from cortexgrid_nb.records import format_size


def _load_module(name: str) -> Any:
    return Unicode((files("cortexgrid_nb.notebook") / "static" / f"{name}.js").read_text("utf-8")).tag(sync=True)


class TextField(AnyWidget):
    """When the handler of a click or of Enter runs, `value` is what the field showed at that moment."""

    _esm = _load_module("text_field")
    value = Unicode()
    description = Unicode().tag(sync=True)
    placeholder = Unicode().tag(sync=True)
    disabled = Bool().tag(sync=True)
    rows = Int().tag(sync=True)
    """With 1 or more, Enter inserts a line break."""
    clears_on_submit = Bool().tag(sync=True)
    shown = Dict({"text": "", "edit_count": 0}).tag(sync=True)

    def __init__(self, value: str = "", **traits: Any) -> None:
        self._edit_count = 0
        self.on_submit: Callable[[], object] = lambda: None
        super().__init__(value=value, **traits)
        self.on_msg(self._on_message)

    @observe("value")
    def _show_value(self, _: object = None) -> None:
        self.shown = {"text": self.value, "edit_count": self._edit_count}

    def _on_message(self, _: object, content: dict[str, Any], buffers: object) -> None:
        self._edit_count, self.value = content["edit_count"], content["text"]
        self._show_value()
        if content["event"] == "submit":
            self.on_submit()


class FileField(AnyWidget):
    """A button that uploads files to a temporary directory. A new choice at once discards the previous one."""

    _esm = _load_module("file_field")
    multiple = Bool().tag(sync=True)

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._directory: tempfile.TemporaryDirectory[str] | None = None
        self.clear()
        super().__init__()
        self.on_msg(self._on_message)

    @property
    def label(self) -> str:
        return ", ".join(path.name for path in self._sizes)

    def get_paths(self) -> list[Path]:
        if self._error:
            raise InvalidRequest(self._error)
        if self._received_bytes < (total_bytes := sum(self._sizes.values())):
            raise InvalidRequest(f"still uploading: {format_size(self._received_bytes)} of {format_size(total_bytes)}")
        return list(self._sizes)

    def clear(self) -> None:
        self._upload_id, self._error, self._received_bytes = None, "", 0
        self._sizes: dict[Path, int] = {}
        if self._directory:
            self._directory.cleanup()

    def close(self) -> None:
        self.clear()
        super().close()

    def _on_message(self, _: object, content: dict[str, Any], buffers: list[memoryview]) -> None:
        try:
            if content["event"] == "start":
                self._start_upload(content["id"], content["files"])
            elif content["id"] != self._upload_id:
                return
            elif content["event"] == "error" or not buffers[0].nbytes:
                raise OSError(content.get("message", "the file is shorter than when it was chosen"))
            elif position := self._find_position():
                with list(self._sizes)[position["index"]].open("ab") as file:
                    self._received_bytes += file.write(buffers[0])
            if position := self._find_position():
                self.send({"id": self._upload_id} | position)
        except OSError as error:
            self._error = f"the upload failed: {error}"
        self._on_change()

    def _start_upload(self, upload_id: Any, entries: list[dict[str, Any]]) -> None:
        self.clear()
        self._upload_id, self._directory = upload_id, tempfile.TemporaryDirectory(prefix="cortexgrid-try-")
        for index, entry in enumerate(entries):
            (path := Path(self._directory.name, str(index), Path(entry["name"]).name)).parent.mkdir()
            path.touch()
            self._sizes[path] = entry["size"]
        if sum(self._sizes.values()) > MAX_REQUEST_BYTES:
            raise OSError(f"a request may hold at most {format_size(MAX_REQUEST_BYTES)}")

    def _find_position(self) -> dict[str, int] | None:
        """Return the file and the offset of the next chunk."""
        offset = self._received_bytes
        for index, size in enumerate(self._sizes.values()):
            if offset < size:
                return {"index": index, "offset": offset}
            offset -= size
        return None


class TailView(AnyWidget):
    """HTML that scrolls to its end, unless the reader has scrolled up."""

    _esm = _load_module("tail_view")
    value = Unicode().tag(sync=True)
    pauses = Bool().tag(sync=True)
    """Keep the content as it is until the reader returns to the end."""


class SecretView(AnyWidget):
    _esm = _load_module("secret_view")

    def show_secret(self, label: str, secret: str) -> None:
        self.send({"label": label, "secret": secret})
