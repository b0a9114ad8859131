// Follows the end of its content only while the reader is there.
export default {
  render({ model, el }) {
    el.classList.add("cg-tail");
    let isAtEnd = true;
    let shownHtml = null;
    const scrollToEnd = () => isAtEnd && (el.scrollTop = el.scrollHeight);
    const show = () => {
      if (shownHtml === model.get("value") || (!isAtEnd && model.get("pauses"))) return;
      const { scrollTop } = el;
      el.innerHTML = shownHtml = model.get("value");
      el.scrollTop = scrollTop;
      scrollToEnd();
    };
    const measure = () => {
      if (el.clientHeight) isAtEnd = el.scrollHeight - el.scrollTop - el.clientHeight < 4;
    };
    el.addEventListener("scroll", () => (measure(), show()));
    model.on("change:value", () => (measure(), show()));
    const observer = new ResizeObserver(scrollToEnd); // its tab may open later
    observer.observe(el);
    show();
    return () => observer.disconnect();
  },
};
