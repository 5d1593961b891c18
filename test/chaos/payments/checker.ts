import { isDeepStrictEqual } from 'node:util';
import type { Charge } from '../../../sample/payments/fake-provider.js';
import type { Receipt } from '../../../sample/payments/ledger.js';
import { isNotKept, type Operation } from '../history.js';

export const FINDINGS = [
  'no row',
  'two or more rows',
  'no charge',
  'two or more charges',
  'two answers',
  'no receipt',
  'hung',
] as const;
export type Finding = (typeof FINDINGS)[number];

/** What went wrong with one payment, given its rows in the ledger and its charges at the provider. */
export function examine({ exchanges }: Operation, rows: Receipt[], charges: Charge[]): Finding[] {
  // A 409, a 5xx or no response asks for a retry. "Done, result not kept" contradicts no answer.
  const answers = new Set(
    exchanges
      .filter(({ outcome }) => typeof outcome === 'number' && outcome !== 409 && outcome < 500)
      .filter((exchange) => !isNotKept(exchange))
      .map(({ outcome, body }) => body ?? outcome),
  );
  const isReceipt = (body: string) =>
    rows.some(
      (row) =>
        isDeepStrictEqual({ ...row }, JSON.parse(body)) &&
        charges.some(({ id }) => id === row.charge),
    );
  // The last request is the one that was sent after all the faults.
  const last = exchanges.at(-1);
  const isSaidDone = last !== undefined && isNotKept(last);

  const found: Record<Finding, boolean> = {
    'no row': rows.length === 0,
    'two or more rows': rows.length > 1,
    'no charge': charges.length === 0,
    'two or more charges': charges.length > 1,
    'two answers': answers.size > 1,
    'no receipt': last?.body === undefined ? !isSaidDone : !isReceipt(last.body),
    hung: exchanges.some(({ outcome }) => outcome === 'hung'),
  };
  return FINDINGS.filter((finding) => found[finding]);
}

/** The payments that met one fault, and how many transactions were still open after them. */
export interface Round {
  fault: string;
  operations: Operation[];
  leftOpen: number;
}

export type Totals = Record<Finding | 'left open', number>;

/** Prints the findings by fault, and returns their totals. `traces` adds the first few payments that have one. */
export function report(
  rounds: Round[],
  rows: Receipt[],
  charges: Charge[],
  traces: boolean,
): Totals {
  const [rowsOf, chargesOf] = [byReference(rows), byReference(charges)];
  const columns = ['faults', 'payments', 'requests', ...FINDINGS, 'left open'];
  const names = [...new Set(rounds.map(({ fault }) => fault)), 'all'];
  const table = Object.fromEntries(
    names.map((name) => [name, Object.fromEntries(columns.map((column) => [column, 0]))]),
  );

  let shown = 0;
  for (const { fault, operations, leftOpen } of rounds) {
    const add = (column: string, count = 1) =>
      [fault, 'all'].forEach((row) => (table[row][column] += count));
    add('faults');
    add('payments', operations.length);
    add('left open', leftOpen);
    for (const operation of operations) {
      const [rows, charges] = [rowsOf.get(operation.id) ?? [], chargesOf.get(operation.id) ?? []];
      const findings = examine(operation, rows, charges);
      add('requests', operation.exchanges.length);
      for (const finding of findings) add(finding);
      if (traces && findings.length > 0 && shown++ < 5) {
        console.log(JSON.stringify({ findings, fault, operation, rows, charges }));
      }
    }
  }
  console.table(table);
  return Object.fromEntries(
    [...FINDINGS, 'left open'].map((column) => [column, table.all[column]]),
  ) as Totals;
}

export function byReference<T extends { reference: string }>(items: T[]): Map<string, T[]> {
  const groups = new Map<string, T[]>();
  for (const item of items) {
    groups.set(item.reference, [...(groups.get(item.reference) ?? []), item]);
  }
  return groups;
}
