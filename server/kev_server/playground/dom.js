// Small helpers for drawing. Text only ever goes in through textContent.

export const $ = (selector, parent = document) => parent.querySelector(selector);

export const element = (tag, properties) => Object.assign(document.createElement(tag), properties);

export const fromTemplate = (selector) => $(selector).content.firstElementChild.cloneNode(true);

// An element with nothing to say is hidden. Unchanged text is left alone, or a screen reader would repeat it.
export function show(target, text) {
  target.hidden = !text;
  if (target.textContent !== (text || "")) target.textContent = text || "";
}

// Unlike `disabled`, this lets a button keep the keyboard's focus.
export const enable = (button, enabled) => button.setAttribute("aria-disabled", !enabled);

// Makes `parent` hold `count` children, keeping those that it has, and returns them.
export function children(parent, count, make) {
  while (parent.children.length > count) parent.lastElementChild.remove();
  while (parent.children.length < count) parent.append(make());
  return [...parent.children];
}
