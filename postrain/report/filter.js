// Filters and sorts each run's samples. It moves and hides elements, and writes no sample's text into the page.
for (const section of document.querySelectorAll(".samples")) {
  const form = section.querySelector("form");
  const list = section.querySelector(".list");
  const samples = [...list.children];
  const reward = sample => Number.parseFloat(sample.dataset.reward); // NaN if it has failed

  function matches(sample) {
    const { step, set, least, most, outcome, text } = form.elements;
    return (!step.value || sample.dataset.step === step.value)
      && (!set.value || sample.dataset.set === set.value)
      && (!least.value || reward(sample) >= least.valueAsNumber)
      && (!most.value || reward(sample) <= most.valueAsNumber)
      && (!outcome.value || sample.dataset.outcome === outcome.value)
      && (!text.value || sample.textContent.toLowerCase().includes(text.value.toLowerCase()));
  }

  function update() {
    const direction = Number(form.elements.order.value);
    const rank = sample => Number.isNaN(reward(sample)) ? Infinity : direction * reward(sample);
    const shown = samples.filter(matches);
    list.replaceChildren(...(direction ? shown.sort((a, b) => rank(a) - rank(b) || 0) : shown));
    form.elements.count.value = `${shown.length} of ${samples.length} samples`;
  }

  form.addEventListener("input", update);
  form.addEventListener("submit", event => event.preventDefault());
  update();
}
