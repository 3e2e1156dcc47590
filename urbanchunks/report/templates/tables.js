// Sorting and printing, for every table of a page. A table's first column names its rows.
"use strict";
(() => {
  // The width between the margins in page.css, on the narrower of A4 and Letter.
  const PAGE_WIDTHS_MM = { portrait: 186, landscape: 255 };
  const PX_PER_MM = 96 / 25.4;
  const MIN_SCALE = 0.8; // a table shrinks this far, to about 7 pt, before it is split
  const collator = new Intl.Collator(undefined, { numeric: true });

  // Text cells sort by their text, and others by `data-value`. Cells without one sort last, after
  // the rows of class `unreliable`, unless the button has `data-all-rows`.
  function sortRows(button) {
    const heading = button.closest("th");
    const table = heading.closest("table");
    const isText = heading.classList.contains("text");
    const isAscending = heading.ariaSort ? heading.ariaSort === "descending" : isText;
    const entries = [...table.tBodies[0].rows].map((row) => {
      const cell = row.cells[heading.cellIndex];
      const value = isText ? cell.textContent : parseFloat(cell.dataset.value);
      const isUnreliable = row.matches(".unreliable") && !("allRows" in button.dataset);
      return { row, value, group: Number.isNaN(value) ? 2 : Number(isUnreliable) };
    });
    const compare = isText ? collator.compare : (a, b) => a - b;
    entries.sort((a, b) => a.group - b.group || (isAscending ? 1 : -1) * compare(a.value, b.value));
    table.tBodies[0].append(...entries.map(({ row }) => row));
    table.querySelector("[aria-sort]")?.removeAttribute("aria-sort");
    heading.ariaSort = isAscending ? "ascending" : "descending";
  }

  function copyForPrint(table) {
    const copy = table.cloneNode(true);
    copy.classList.add("print-table");
    return copy;
  }

  // Return the column widths at the narrowest print layout, and each cell's first column.
  function measureColumns(table) {
    const copy = document.body.appendChild(copyForPrint(table));
    copy.style.width = "min-content";
    const offsets = [...copy.querySelectorAll("th, td")].map((cell) => cell.offsetLeft);
    const edges = [...new Set([...offsets, copy.offsetWidth])].sort((a, b) => a - b);
    copy.remove();
    return {
      widths: edges.slice(1).map((edge, index) => edge - edges[index]),
      cellColumns: offsets.map((offset) => edges.indexOf(offset)),
    };
  }

  // Return groups of column indices that each fit `pageWidth`, and each start with column 0.
  function groupColumns(widths, pageWidth) {
    const groups = [];
    let freeWidth = -1;
    for (let column = 1; column < widths.length; column++) {
      if (widths[column] > freeWidth) {
        groups.push([0]);
        freeWidth = pageWidth - widths[0];
      }
      groups.at(-1).push(column);
      freeWidth -= widths[column];
    }
    return groups;
  }

  function selectColumns(table, cellColumns, columns) {
    const part = copyForPrint(table);
    part.querySelectorAll("th, td").forEach((cell, index) => {
      const start = cellColumns[index];
      const span = columns.filter((column) => column >= start && column < start + cell.colSpan);
      if (span.length) cell.colSpan = span.length;
      else cell.remove();
    });
    return part;
  }

  // The orientation is unknown before printing, so page.css selects one of two layouts.
  function fitTableToPage(table) {
    const { widths, cellColumns } = measureColumns(table);
    const original = table.closest(".scroll") ?? table;
    for (const [orientation, widthMm] of Object.entries(PAGE_WIDTHS_MM)) {
      const scale = (widthMm * PX_PER_MM) / widths.reduce((sum, width) => sum + width, 0);
      original.classList.toggle(`replaced-in-${orientation}`, scale < 1);
      if (scale >= 1) continue;
      const parts = document.createElement("div");
      parts.className = `table-parts print-only ${orientation}-only`;
      if (scale >= MIN_SCALE) {
        parts.appendChild(copyForPrint(table)).style.zoom = scale;
      } else {
        groupColumns(widths, widthMm * PX_PER_MM).forEach((columns, index, groups) => {
          const part = parts.appendChild(selectColumns(table, cellColumns, columns));
          part.createCaption().append(` Part ${index + 1} of ${groups.length}`);
        });
      }
      original.after(parts);
    }
  }

  function removeParts() {
    for (const parts of document.querySelectorAll(".table-parts")) parts.remove();
  }

  addEventListener("beforeprint", () => {
    removeParts();
    document.querySelectorAll("table").forEach(fitTableToPage);
  });
  addEventListener("afterprint", removeParts);
  document.addEventListener("click", ({ target }) => {
    const button = target.closest("button.sort");
    if (button) sortRows(button);
  });
})();
