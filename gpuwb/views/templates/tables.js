// Search, sorting, further rows and export for every table. Outside text only ever becomes textContent.
(() => {
  const LOOKS = JSON.parse(document.getElementById("looks").textContent);
  const MORE_ROWS = 100;
  const OF_CARD = ["node", "gpu", "model", "uuid"];
  const GPU = /\bgpu +(\d+)\b/g;
  const lookOf = (word) => LOOKS[Object.hasOwn(LOOKS, word) ? word : "skipped"];

  function element(tag, properties = {}, ...children) {
    const made = Object.assign(document.createElement(tag), properties);
    made.append(...children);
    return made;
  }

  function unpack(holder) {
    const table = JSON.parse(holder.querySelector("script").textContent);
    const columns = Object.entries(table.columns);
    table.rows = Array.from({ length: Number(holder.dataset.rows) }, (_, n) =>
      Object.fromEntries(columns.map(([name, { values, indexes }]) => [name, values[indexes ? indexes[n] : n]])),
    );
    return table;
  }

  function text(value, kind) {
    if (typeof value === "boolean") return value ? "yes" : "no";
    if (Array.isArray(value)) return value.join(", ");
    return kind === "time" && value ? value.slice(0, 16).replace("T", " ") : String(value ?? "");
  }

  const withCode = (prose) => prose.split(/`([^`]+)`/).map((part, n) => (n % 2 ? element("code", {}, part) : part));

  function cell(row, [key, heading, kind]) {
    const made = element("td", { className: kind });
    made.dataset.label = heading;
    if (kind === "card") {
      made.append(element("b", {}, row.node), text(row.gpu) && `, GPU ${text(row.gpu)}`);
      for (const line of [row.model, row.uuid]) if (line) made.append(element("br"), element("small", {}, line));
    } else if (kind === "badge" && row[key]) {
      const [background, color] = lookOf(row[key]);
      const badge = element("span", { className: "pill" }, row[key].replace("_", " "));
      Object.assign(badge.style, { background, color });
      made.append(badge);
    } else if (kind === "diagnosis" && row[key]) {
      const [lead, ...rest] = row[key].split(". ");
      made.append(lead, ...(rest.length ? [". ", element("small", {}, ...withCode(rest.join(". ")))] : []));
    } else if (kind === "prose" && row[key]) {
      made.append(...withCode(text(row[key])));
    } else {
      made.append(text(row[key], kind));
    }
    return made;
  }

  function csvCell(value) {
    const plain = String(value ?? "");
    // A spreadsheet would take such text for a formula.
    const inert = typeof value !== "number" && /^[=+\-@\t\r]/.test(plain) ? `'${plain}` : plain;
    return /[",\r\n]/.test(inert) ? `"${inert.replaceAll('"', '""')}"` : inert;
  }

  function save(name, type, content) {
    const href = URL.createObjectURL(new Blob([content], { type }));
    element("a", { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60000);
  }

  function enliven(holder) {
    // Those are for a notebook, where this script does not run.
    holder.querySelector(".rest")?.remove();
    holder.querySelector(".tools").removeAttribute("style");
    const body = holder.querySelector("tbody");
    const status = holder.querySelector(".shown");
    const search = element("input", { type: "search", placeholder: "Search", ariaLabel: "Search this table" });
    let table, texts, order, most = body.rows.length;
    // The data is parsed at the first use, so that a page of 40,000 rows opens as fast as one of 40.
    const loaded = () => (table ??= unpack(holder));

    function matching() {
      const visible = loaded().shown.flatMap(([key, , kind]) => (kind === "card" ? OF_CARD : [key]).map((name) => [name, kind]));
      const typed = search.value.toLowerCase();
      const indexes = visible.some(([name]) => name === "gpu") ? [...typed.matchAll(GPU)].map((found) => found[1]) : [];
      const words = (indexes.length ? typed.replace(GPU, " ") : typed).split(/\s+/).filter(Boolean);
      texts ??= table.rows.map((row) => visible.map(([name, kind]) => text(row[name], kind)).join(" ").toLowerCase());
      const isGpu = (row) => indexes.every((index) => text(row.gpu).split(", ").includes(index));
      const rows = table.rows.filter((row, n) => isGpu(row) && words.every((word) => texts[n].includes(word)));
      return order ? rows.sort(order) : rows;
    }

    function draw() {
      const rows = matching();
      const first = rows.slice(0, most);
      body.replaceChildren(...first.map((row) => element("tr", {}, ...table.shown.map((shown) => cell(row, shown)))));
      const noun = search.value ? "matching rows" : "rows";
      const tally = `${first.length.toLocaleString("en")} of ${rows.length.toLocaleString("en")} ${noun}`;
      status.textContent = rows.length ? tally : "No row matches.";
      more.hidden = rows.length <= most;
    }

    const button = (label, onclick) => element("button", { type: "button", onclick }, label);
    const more = button("Show more", () => draw((most += MORE_ROWS)));
    more.hidden = Number(holder.dataset.rows) <= most;
    const exported = () => matching().map((row) => Object.fromEntries(table.exported.map((name) => [name, row[name]])));
    const csv = button("CSV", () => {
      const lines = [loaded().exported, ...exported().map(Object.values)];
      save(`${table.name}.csv`, "text/csv", lines.map((line) => `${line.map(csvCell).join(",")}\n`).join(""));
    });
    const json = button("JSON", () => save(`${loaded().name}.json`, "application/json", JSON.stringify(exported())));
    search.oninput = () => draw((most = Math.max(most, 10)));
    const headings = [...holder.querySelectorAll("th")];
    headings.forEach((heading, place) => {
      heading.replaceChildren(element("button", { type: "button", className: "sort" }, heading.textContent));
      heading.onclick = () => {
        const [key, , kind] = loaded().shown[place];
        const { compare } = new Intl.Collator("en", { numeric: true });
        const sign = heading.ariaSort === "ascending" ? -1 : 1;
        for (const other of headings) other.ariaSort = null;
        heading.ariaSort = sign > 0 ? "ascending" : "descending";
        const byText = (a, b, name = key) => compare(text(a[name]), text(b[name]));
        const severity = (row) => (row[key] ? lookOf(row[key])[2] : 99);
        const ascending = {
          number: (a, b) => a[key] - b[key],
          badge: (a, b) => severity(a) - severity(b) || byText(a, b),
          card: (a, b) => byText(a, b, "node") || byText(a, b, "gpu"),
        }[kind];
        order = (a, b) => sign * (ascending ?? byText)(a, b);
        draw();
      };
    });
    // Paper cannot be searched, so it gets all that needs action.
    if (holder.querySelector(".stacks")) {
      let onScreen = most;
      addEventListener("beforeprint", () => ((onScreen = most === Infinity ? onScreen : most), draw((most = Infinity))));
      addEventListener("afterprint", () => draw((most = onScreen)));
    }
    if (!more.hidden || most > 5) holder.prepend(search);
    holder.querySelector(".tools").append(more, element("span", { className: "exports" }, csv, json));
  }

  document.querySelectorAll(".data").forEach(enliven);
})();
