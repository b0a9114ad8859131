// Each edit is a message of its own, so the kernel has it before a later Enter or click.
// A stock widget merges its edits while the kernel is busy, and sends them after those events.
export default () => {
  let editCount = 0;
  return {
    render({ model, el }) {
      const rows = model.get("rows");
      const label = document.createElement("label");
      const input = document.createElement(rows ? "textarea" : "input");
      el.classList.add("jupyter-widgets", "widget-inline-hbox", rows ? "widget-textarea" : "widget-text");
      label.className = "widget-label";
      input.className = "widget-input";
      input.id = label.htmlFor = `cg-${Math.random().toString(36).slice(2)}`;
      Object.assign(input, { autocomplete: "off", spellcheck: false }, rows ? { rows } : { type: "text" });
      el.append(label, input);

      const showProperties = () => {
        label.textContent = model.get("description");
        label.style.display = label.textContent ? "" : "none";
        Object.assign(input, { placeholder: model.get("placeholder"), disabled: model.get("disabled") });
      };
      const showText = () => {
        const { text, edit_count } = model.get("shown");
        if (edit_count < editCount) return; // the user has typed since
        editCount = edit_count;
        if (input.value !== text) input.value = text;
      };
      const send = (event) => model.send({ event, text: input.value, edit_count: ++editCount });

      input.addEventListener("input", () => send("edit"));
      input.addEventListener("keydown", (event) => {
        if (event.key !== "Enter" || event.isComposing || rows) return;
        event.stopPropagation();
        send("submit");
        if (model.get("clears_on_submit")) {
          input.value = "";
          send("edit");
        }
      });
      for (const name of ["description", "placeholder", "disabled"]) model.on(`change:${name}`, showProperties);
      model.on("change:shown", showText);
      showProperties();
      input.value = model.get("shown").text;
      showText();
    },
  };
};
