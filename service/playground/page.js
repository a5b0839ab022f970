// What the page's parts share. Users' text reaches the page through text nodes alone.

export function $(selector) {
  return document.querySelector(selector);
}

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function counted(count, noun) {
  return `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;
}

// A screen reader would read out again a text that is only set again.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

// A control that goes while it has the focus leaves that to the question.
export function setShown(control, isShown) {
  if (!isShown && document.activeElement === control) $("#question").focus({ preventScroll: true });
  control.hidden = !isShown;
}

// The banner stays at the top of the screen, however far the page is scrolled.
export function showBanner(text) {
  $("#error").hidden = !text;
  $("#error span").textContent = text;
}

export function report(error) {
  showBanner(error.message);
  if (error.status === 401) {
    $("#key-field").hidden = false;
    $("#key").focus();
  }
}

// Makes an event's handler, whose failure shows in the banner.
export function reporting(action) {
  return async (event) => {
    if (["submit", "drop"].includes(event?.type)) event.preventDefault();
    showBanner("");
    try {
      await action(event);
    } catch (error) {
      if (error.name !== "AbortError") report(error);
    }
  };
}

export async function copy(text) {
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(text);
    return;
  }
  // Over plain HTTP from another machine, a browser offers only this older way.
  const write = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", write);
  const isCopied = document.execCommand("copy");
  document.removeEventListener("copy", write);
  if (!isCopied) throw new Error("The browser did not let the page copy. Select the text instead.");
}
