// Ticks all calls at once, and keeps the inbox current. Without it, the forms still work.

const POLL_MS = 2000;

const form = document.getElementById("deciding");
const cards = document.getElementById("cards");
const all = document.getElementById("all");
const boxes = () => [...cards.querySelectorAll('[name="call"]:enabled')];

function showTicks() {
  const count = boxes().filter((box) => box.checked).length;
  all.checked = count > 0 && count === boxes().length;
  all.indeterminate = count > 0 && !all.checked;
  for (const label of form.querySelectorAll(".ticked")) {
    label.textContent = `${count} ticked`;
    label.parentElement.disabled = !count;
  }
}

// No card moves or goes, or a click could land on another call than the one that was read.
function takeCards(fresh) {
  for (const card of cards.children) {
    const now = fresh.getElementById(card.id);
    if (Boolean(now) !== card.classList.contains("gone")) continue;
    card.classList.toggle("gone", !now);
    for (const control of card.querySelectorAll("input, button")) {
      control.disabled = !now || (control.name === "call" && now.querySelector('[name="call"]').disabled);
    }
  }
  cards.append(...[...fresh.getElementById("cards").children].filter(({ id }) => !document.getElementById(id)));
  form.querySelector(".bar").hidden = !cards.children.length;
  showTicks();
}

async function refresh() {
  const response = await fetch(form.action);
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!fresh.getElementById("cards")) throw new Error(`The console answered ${response.status}`);
  document.title = fresh.title;
  for (const id of ["heading", "health", "rest"]) {
    const [part, now] = [document.getElementById(id), fresh.getElementById(id)];
    const isInUse = part.contains(document.activeElement) || part.querySelector("button:hover");
    if (!isInUse && part.innerHTML !== now.innerHTML) part.replaceChildren(...now.childNodes);
  }
  takeCards(fresh);
}

async function keepCurrent() {
  try {
    await refresh();
  } catch {
    const notice = Object.assign(document.createElement("p"), { className: "notice refused" });
    notice.textContent = "This page is no longer kept current. The console is out of reach, or you must sign in again.";
    document.getElementById("health").replaceChildren(notice);
  }
  setTimeout(keepCurrent, document.hidden ? 15 * POLL_MS : POLL_MS);
}

all.parentElement.hidden = false;
form.addEventListener("change", ({ target }) => {
  if (target === all) for (const box of boxes()) box.checked = all.checked;
  showTicks();
});
showTicks();
// So that loading the page again does not send its form again.
history.replaceState(null, "", form.action);
if (document.getElementById("heading")) setTimeout(keepCurrent, POLL_MS);
