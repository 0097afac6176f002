"""The report's frame: its style, and the one script that sorts and filters its tables.

The script is a constant, which the page's policy allows by its digest. It reads names only as the cells' text.
"""

from base64 import b64encode
from hashlib import sha256

STYLE = """
html { color: #222; background: #fff }
body { font: 16px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.7rem; line-height: 1.2 }
h2 { margin-top: 2.2rem; border-bottom: 1px solid #ddd }
h3 { margin-bottom: .3rem }
.scroll { max-height: 28rem; overflow: auto; margin: .5rem 0 1rem; border-bottom: 1px solid #ddd }
table { border-collapse: separate; border-spacing: 0; font-size: .92rem; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: .2rem 1.2rem .2rem 0; border-bottom: 1px solid #eee }
th { position: sticky; top: 0; background: #fff; border-color: #999 }
td { max-width: 26rem; overflow-wrap: break-word }
.long { min-width: 16rem }
th button { all: unset; cursor: pointer }
th button:focus-visible { outline: 2px solid #0072b2 }
th button::after { content: "\\a0↕"; color: #999 }
[aria-sort=ascending] button::after { content: "\\a0↑"; color: #222 }
[aria-sort=descending] button::after { content: "\\a0↓"; color: #222 }
input { font: inherit; padding: .2rem .5rem; width: 14rem; max-width: 55% }
output, figcaption, .aside { color: #555; font-size: .9rem }
output { margin-left: .8rem }
p, pre, li, dt, dd { overflow-wrap: anywhere }
dt { font-weight: bold; margin-top: .8rem } dd { margin-left: 1rem }
.linked, .unlinked { font-weight: bold } .undecided { color: #767676 }
figure { margin: 1.2rem 0 } figure div { overflow-x: auto } img { max-width: 100% }
.wide { max-width: max(100%, 36rem) }
pre { background: #f5f5f5; padding: .8rem; white-space: pre-wrap }
.passed, .failed { display: block; margin: .3rem 0; padding: .4rem 1rem; border-left: 6px solid }
.passed { border-color: #0072b2; background: #e8f2f9 }
.failed { border-color: #d55e00; background: #fdeee3 }
"""

SCRIPT = """
const collator = new Intl.Collator(undefined, {numeric: true});
const number = text => /^[<>+-]?[\\d.,]+%?$/.test(text)
  ? parseFloat(text.replace(/[<>,]/g, "")) + ({"<": -1e-6, ">": 1e-6}[text[0]] || 0) : NaN;
const compare = (a, b) => isNaN(a.number) || isNaN(b.number)
  ? isNaN(a.number) - isNaN(b.number) || collator.compare(a.text, b.text) : a.number - b.number;

for (const box of document.querySelectorAll(".sortable")) {
  const body = box.querySelector("tbody"), rows = [...body.rows], headers = [...box.querySelectorAll("th")];
  headers.forEach((header, place) => {
    const button = document.createElement("button");
    button.textContent = header.textContent;
    header.replaceChildren(button);
    button.addEventListener("click", () => {
      const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
      headers.forEach(other => other.removeAttribute("aria-sort"));
      header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      const key = (row, text) => ({row, text, number: number(text)});
      const keys = rows.map(row => key(row, row.cells[place].textContent));
      body.replaceChildren();
      keys.sort((a, b) => sign * compare(a, b)).forEach(key => body.append(key.row));
      box.scrollTop = 0;
    });
  });
  if (rows.length < 2) continue;
  const input = document.createElement("input"), count = document.createElement("output");
  const texts = rows.map(row => [...row.cells].map(cell => cell.textContent).join(" ").toLowerCase());
  input.type = "search";
  input.placeholder = input.ariaLabel = "Filter";
  const filter = () => {
    const words = input.value.toLowerCase().split(/\\s+/);
    rows.forEach((row, k) => row.hidden = !words.every(word => texts[k].includes(word)));
    count.textContent = `${rows.filter(row => !row.hidden).length} of ${rows.length} rows`;
  };
  input.addEventListener("input", filter);
  box.before(input, count);
  filter();
}
"""


def framed(body: str) -> str:
    digest = b64encode(sha256(SCRIPT.encode()).digest()).decode()
    policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f"<title>pyro_crl report</title><style>{STYLE}</style></head>\n"
        f"<body>{body}<script>{SCRIPT}</script></body></html>\n"
    )
