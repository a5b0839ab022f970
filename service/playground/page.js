// What the page's parts share. Users' text reaches the page through text nodes alone.

export const $ = (selector) => document.querySelector(selector);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// The banner stays at the top of the screen, however far the page is scrolled.
export function alertOf(text) {
  $("#error").hidden = !text;
  $("#error span").textContent = text;
}

export function reporting(action) {
  return async (event) => {
    if (["submit", "drop"].includes(event?.type)) event.preventDefault();
    alertOf("");
    try {
      await action(event);
    } catch (error) {
      if (error.name === "AbortError") return;
      alertOf(error.message);
      if (error.status === 401) {
        $("#key-field").hidden = false;
        $("#key").focus();
      }
    }
  };
}
