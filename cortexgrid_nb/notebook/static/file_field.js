// Jupyter closes the kernel's connection on a message of over 10 MiB, so files go in acknowledged chunks.
const CHUNK_BYTES = 2 ** 20;

export default {
  render({ model, el }) {
    const button = document.createElement("button");
    const input = Object.assign(document.createElement("input"), { type: "file", hidden: true });
    button.className = "jupyter-widgets jupyter-button widget-button";
    el.classList.add("widget-upload");
    el.append(button, input);
    let upload = null;

    const showLabel = () => {
      input.multiple = model.get("multiple");
      button.textContent = input.multiple ? "Files" : "File";
    };
    button.addEventListener("click", () => input.click());
    input.addEventListener("change", () => {
      if (!input.files.length) return;
      upload = { id: Math.random(), files: [...input.files] };
      input.value = ""; // so that the same file can be chosen again
      model.send({ event: "start", id: upload.id, files: upload.files.map(({ name, size }) => ({ name, size })) });
    });
    model.on("msg:custom", async ({ id, index, offset }) => {
      if (id !== upload?.id) return;
      try {
        const chunk = await upload.files[index].slice(offset, offset + CHUNK_BYTES).arrayBuffer();
        model.send({ event: "chunk", id }, undefined, [chunk]);
      } catch (error) {
        model.send({ event: "error", id, message: String(error) });
      }
    });
    model.on("change:multiple", showLabel);
    showLabel();
  },
};
