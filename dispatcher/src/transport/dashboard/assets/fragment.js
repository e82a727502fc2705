// Expands the <details> element that the URL's fragment names.

function expandTarget() {
  const target = document.getElementById(location.hash.slice(1));
  if (target instanceof HTMLDetailsElement) target.open = true;
}

addEventListener("hashchange", expandTarget);
expandTarget();
