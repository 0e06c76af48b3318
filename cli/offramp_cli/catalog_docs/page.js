const searchInput = document.getElementById("search");
const container = document.getElementById("sections");
const elementsInOrder = [...container.children];
const queryElements = (selector, root = document) => [...root.querySelectorAll(selector)];
const getSearchText = (element) => element.textContent.trim().toLowerCase();
const groups = queryElements("[data-group]").map((section) => ({
  section,
  indexEntry: queryElements("[data-for]").find((entry) => entry.dataset.for === section.id),
  name: getSearchText(section.querySelector("h2, h3")),
  heading: getSearchText(section.querySelector("header")),
  paths: queryElements(".files code", section).map(getSearchText),
  fieldNames: queryElements("[data-item] > th code", section).map(getSearchText),
  items: queryElements("[data-item]", section).map((element) => ({ element, text: getSearchText(element) })),
}));
const indexEntries = queryElements("[data-for]");

// A lower rank is listed first: a table before its fields, and a field before a mention.
function computeRank({ name, fieldNames }, query, terms) {
  const criteria = [
    name === query,
    terms.includes(name),
    fieldNames.includes(query),
    terms.every((term) => name.includes(term)),
    terms.some((term) => fieldNames.some((fieldName) => fieldName.includes(term))),
    true,
  ];
  return criteria.indexOf(true);
}

// Returns the groups with a file whose name or path begins with `query`, which may have a part's sequence number.
function findGroupsByFile(query) {
  const prefix = query.replace(/\.\d{4,}(?=\.)/, "");
  if (!/[./]/.test(prefix)) return [];
  return groups.filter(({ paths }) => paths.some((path) => `/${path}`.includes(`/${prefix}`)));
}

function applyFilter() {
  const query = searchInput.value.trim().toLowerCase();
  const terms = query.split(/[\s.]+/).filter(Boolean);
  const fileGroups = findGroupsByFile(query);
  for (const group of groups) {
    const matchesTerms = (text) => terms.every((term) => group.heading.includes(term) || text.includes(term));
    for (const { element, text } of group.items) {
      element.hidden = !(fileGroups.length ? fileGroups.includes(group) : matchesTerms(text));
    }
    group.section.hidden = terms.length > 0 && group.items.every(({ element }) => element.hidden);
    if (group.indexEntry) group.indexEntry.hidden = group.section.hidden;
  }
  const results = groups
    .filter(({ section }) => terms.length && !section.hidden)
    .sort((first, second) => computeRank(first, query, terms) - computeRank(second, query, terms));
  container.append(...(terms.length ? results.map(({ section }) => section) : elementsInOrder));
  const sortedEntries = terms.length ? results.flatMap(({ indexEntry }) => indexEntry ?? []) : indexEntries;
  document.querySelector(".index").append(...sortedEntries);
  for (const element of queryElements("[data-unfiltered]")) element.hidden = terms.length > 0;
  const summary = results.length ? `Found in ${results.length} ${results.length === 1 ? "section" : "sections"}` : "No match";
  document.getElementById("matches").textContent = terms.length ? summary : "";
}

function setQuery(query) {
  if (searchInput.value === query) return;
  searchInput.value = query;
  applyFilter();
}

// Each history entry has its own query, so that Back and a reload restore it.
const restoreQuery = () => setQuery(history.state?.query ?? "");
addEventListener("popstate", restoreQuery);
searchInput.addEventListener("input", () => {
  applyFilter();
  scrollTo(0, 0);
  history.replaceState({ query: searchInput.value }, "");
});
// The filter may hide the link's target.
document.addEventListener("click", (event) => event.target.closest("a") && setQuery(""));

searchInput.hidden = false;
restoreQuery();
