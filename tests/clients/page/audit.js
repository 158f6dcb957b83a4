// Lists what is wrong with the view: sideways scrolling, controls with no name, markup that came
// from a text, and text below WCAG's contrast of 4.5.
() => {
  const faults = [];
  const root = document.documentElement;
  if (root.scrollWidth > root.clientWidth) faults.push(`it is ${root.scrollWidth} px wide`);
  if (document.querySelector("img:not([src^='blob:']), b")) faults.push("a text became markup");

  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (layers) => {
    for (const colour of layers) {
      canvas.fillStyle = colour;
      canvas.fillRect(0, 0, 1, 1);
    }
    const linear = (level) => (level <= 10 ? level / 3294 : ((level / 255 + 0.055) / 1.055) ** 2.4);
    const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data].map(linear);
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
  };
  const backgrounds = (element) =>
    element
      ? [...backgrounds(element.parentElement), getComputedStyle(element).backgroundColor]
      : [];

  for (const element of document.querySelectorAll("body *:not(svg *)")) {
    if (!element.checkVisibility()) continue;
    const isControl = element.matches("input, select, textarea, button, a, audio, progress");
    const text = element.matches("button, a")
      ? element.textContent
      : element.labels?.[0]?.textContent;
    if (isControl && !text?.trim() && !element.ariaLabel)
      faults.push(`no name: ${element.outerHTML}`);
    if (
      ![...element.childNodes].some((node) => node.nodeType === Node.TEXT_NODE && node.data.trim())
    )
      continue;
    const behind = backgrounds(element);
    const [dark, light] = [
      luminance(behind),
      luminance([...behind, getComputedStyle(element).color]),
    ].sort((a, b) => a - b);
    if ((light + 0.05) / (dark + 0.05) < 4.5) faults.push(`low contrast: ${element.textContent}`);
  }
  return faults;
}
