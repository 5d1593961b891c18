export type Row = (string | number)[];

/** Prints a Markdown table, ready for docs/reference/faults.md. */
export function printTable(head: string[], rows: Row[]): void {
  const isNumeric = head.map((_, column) => rows.some((row) => typeof row[column] === 'number'));
  const texts = [head, ...rows].map((row) => row.map((cell) => cell.toLocaleString('en-US')));
  const widths = head.map((_, column) => Math.max(3, ...texts.map((row) => row[column].length)));
  const rule = widths.map(
    (width, column) => '-'.repeat(width - 1) + (isNumeric[column] ? ':' : '-'),
  );
  const pad = (text: string, column: number) =>
    isNumeric[column] ? text.padStart(widths[column]) : text.padEnd(widths[column]);

  const lines = texts.toSpliced(1, 0, rule).map((row) => `| ${row.map(pad).join(' | ')} |`);
  console.log(`\n${lines.join('\n')}`);
}
