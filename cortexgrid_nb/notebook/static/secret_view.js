// The secret arrives as a message and is never part of a widget's state, which a notebook may save.
export default {
  render({ model, el }) {
    model.on("msg:custom", ({ label, secret }) => {
      const create = (tag, className, textContent) =>
        Object.assign(document.createElement(tag), { className, textContent });
      const hide = create("button", "jupyter-widgets jupyter-button widget-button", "Hide");
      const row = create("div", "cg-secret", "");
      hide.addEventListener("click", () => el.replaceChildren());
      row.append(create("pre", "", secret), hide);
      el.replaceChildren(...(secret ? [create("div", "cg-dim", label), row] : []));
    });
  },
};
