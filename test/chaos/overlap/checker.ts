import { isFinal, type Operation } from '../history.js';
import { FINDINGS as PAYMENT_FINDINGS } from '../payments/checker.js';
import { ANSWER_FINDINGS, examineAnswers } from './answers.js';
import type { Repeat } from './causes.js';
import { overlaps, type Evidence, type KeyLine } from './evidence.js';
import { examineRepeats, REPEAT_FINDINGS } from './repeats.js';
import { runsIn } from './runs.js';
import type { StoreName } from './settings.js';
import type { Audit } from './stage.js';

/** For each kind of finding. */
const TRACES = 2;

export interface Verdict {
  /** How many keys have each finding. All must be zero. */
  findings: Map<string, number>;
  secondEffects: Repeat[];
  secondAnswers: Repeat[];
}

/** Judges every key, and prints the history of the first few that go wrong. */
export function check(
  operations: Operation[],
  evidence: Evidence,
  store: StoreName,
  audit: Audit | undefined,
): Verdict {
  const names = [...ANSWER_FINDINGS, ...(audit ? PAYMENT_FINDINGS : REPEAT_FINDINGS)];
  const findings = new Map(names.map((name) => [name, 0]));
  const verdict: Verdict = { findings, secondEffects: [], secondAnswers: [] };

  for (const operation of operations) {
    const lines = evidence.lines.get(operation.id) ?? [];
    const runs = runsIn(lines, evidence);
    const found = examineAnswers(operation, runs, evidence, store);
    if (audit) found.push(...audit.examine(operation));
    else {
      const repeats = examineRepeats(operation, lines, runs, evidence);
      found.push(...repeats.findings);
      verdict.secondEffects.push(...repeats.secondEffects);
      verdict.secondAnswers.push(...repeats.secondAnswers);
    }

    const kinds = [...new Set(found.map((finding) => finding.split(':')[0]))];
    if (kinds.some((kind) => findings.get(kind)! < TRACES)) {
      trace(operation, found, lines, evidence);
    }
    for (const kind of kinds) findings.set(kind, findings.get(kind)! + 1);
  }
  if (audit) findings.set('transactions left open', audit.leftOpen);
  return verdict;
}

/** One line for each event, with times in milliseconds from the key's first request. */
function trace(
  { id, exchanges }: Operation,
  found: string[],
  lines: KeyLine[],
  evidence: Evidence,
): void {
  const from = Math.min(...exchanges.map(({ sentAt }) => sentAt));
  const to = Math.max(lines.at(-1)?.at ?? from, exchanges.find(isFinal)?.endedAt ?? Infinity);
  const spans = [
    ...evidence.faults,
    ...evidence.stalls.map((stall) => ({ name: 'stall', ...stall })),
    ...evidence.exits.map((exit) => ({ name: 'exit', ...exit })),
  ];
  const events = [
    ...spans
      .filter((span) => overlaps(span, from, to))
      .map((span) => ({ at: span.from, ...span, from: undefined })),
    ...lines.map((line) => ({ ...line, key: undefined, operation: undefined })),
    ...exchanges.map(({ endedAt, ...exchange }) => ({ at: endedAt, ...exchange })),
  ];
  const relative = (name: string, value: unknown) => {
    if (name === 'at') return undefined;
    return name === 'sentAt' || name === 'to' ? Math.round((value as number) - from) : value;
  };

  console.log(`\n${id}: ${found.join('; ')}`);
  for (const event of events.sort((a, b) => a.at - b.at)) {
    console.log(`${Math.round(event.at - from)}`.padStart(8), JSON.stringify(event, relative));
  }
}
