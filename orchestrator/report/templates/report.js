const heat = document.querySelector(".heat");
const steps = JSON.parse(heat.dataset.steps);
const view = document.getElementById("view");
const filter = document.getElementById("filter");

function paint() {
  for (const cell of heat.querySelectorAll(".cell")) {
    const value = JSON.parse(cell.dataset.v)[view.selectedIndex];
    const shade = value === null ? "none" : steps.filter((step) => value > step).length;
    cell.className = cell.className.replace(/\bs(\d|none)\b/, `s${shade}`);
    cell.dataset.name ??= cell.title;
    cell.title = cell.dataset.name + (value === null ? "" : `, ${value > 0 ? "+" : ""}${(100 * value).toFixed(1)}%`);
  }
}

function narrow() {
  for (const row of document.querySelectorAll("#findings tr")) {
    row.hidden = !row.textContent.toLowerCase().includes(filter.value.toLowerCase());
  }
}

paint();
view.addEventListener("change", paint);
if (filter) {
  filter.addEventListener("input", narrow);
  heat.addEventListener("click", () => {
    filter.value = "";
    narrow();
  });
}
