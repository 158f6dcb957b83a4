// Reads a CSV file only to show its cells. The server reads the file itself for the predictions.

function decode(bytes) {
  const mark = (bytes[0] << 8) | bytes[1];
  return new TextDecoder({ 0xfffe: "utf-16le", 0xfeff: "utf-16be" }[mark] ?? "utf-8").decode(bytes);
}

// The header and the rows, without blank lines and without empty rows at the end.
export async function readCsv(file) {
  const whole = decode(new Uint8Array(await file.arrayBuffer())).replace(/^\s*[\r\n]/, "");
  const [hint = "", hinted] = whole.match(/^sep=([,;\t])[\r\n]+/) ?? [];
  const text = whole.slice(hint.length);
  const header = text.replace(/"[^"]*"/g, "").match(/.*/)[0];
  const separator =
    hinted ?? [",", ";", "\t"].sort((a, b) => header.split(b).length - header.split(a).length)[0];
  const cell = new RegExp(
    ` *(?:"([^"]*(?:""[^"]*)*)" *|([^${separator}\\r\\n]*))(${separator}|[\\r\\n]+|$)`,
    "gy",
  );
  const rows = [[]];
  for (const [, quoted, plain, end] of text.matchAll(cell)) {
    rows.at(-1).push(quoted?.replaceAll('""', '"') ?? plain.trim());
    if (end !== separator) rows.push([]);
  }
  while (rows.length && !rows.at(-1).some(Boolean)) rows.pop();
  return rows;
}

export const csvLine = (cells) => cells.map((cell) => `"${cell.replaceAll('"', '""')}"`).join(",");
