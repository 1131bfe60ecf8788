for (const slider of document.querySelectorAll(".slider input")) {
  const section = slider.closest(".case");
  const names = JSON.parse(slider.dataset.slices);
  const show = () => {
    for (const panel of section.querySelectorAll("svg")) {
      const { width, height } = panel.viewBox.baseVal;
      panel.setAttribute("viewBox", `0 ${slider.value * height} ${width} ${height}`);
    }
    section.querySelector("output").textContent = names[slider.value];
    slider.setAttribute("aria-valuetext", names[slider.value]);
  };
  slider.addEventListener("input", show);
  slider.parentElement.hidden = false;
  show();
}
