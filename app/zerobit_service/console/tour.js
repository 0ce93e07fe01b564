// The three-step tour that is shown for the demo catalog.

import { createElement, setChildren } from "./dom.js";
import { state } from "./state.js";

export const isDemo = () => state.model?.source.backbone?.startsWith("builtin:");

function renderTourStep({ href, title, instruction, isDone }, index) {
  const marker = isDone ? "✓ " : `${index + 1}. `;
  return createElement(isDone ? "li.done" : "li", {}, marker, createElement("a", { href }, title), ` ${instruction}`);
}

export function updateTour(container) {
  container.hidden = !isDemo();
  const userClasses = state.classes.filter(({ origin }) => origin === "user");
  const steps = [
    {
      href: "#describe",
      title: "Describe",
      instruction: "two striped blue stars, and save them.",
      isDone: userClasses.length > 0,
    },
    {
      href: "#review",
      title: "Confirm",
      instruction: "or correct a few predictions.",
      isDone: state.classes.some(({ confirmed }) => confirmed),
    },
    {
      href: "#discover",
      title: "Discover",
      instruction: "a group that has no class, and name it.",
      isDone: userClasses.some(({ examples }) => examples),
    },
  ];
  const progress = steps.map(({ isDone }) => isDone).join();
  if (container.hidden || container.dataset.progress === progress) return;
  container.dataset.progress = progress;
  setChildren(container, createElement("ol", {}, steps.map(renderTourStep)));
}
