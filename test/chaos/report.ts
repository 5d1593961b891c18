import type { Verdict } from './checker.js';
import { isFinal, overlaps, type Evidence, type Exchange, type Operation } from './history.js';
import type { Memory } from './memory.js';
import { countOverlap, type Round } from './rounds.js';

/** What one campaign measured. */
export interface Figures extends Verdict {
  keys: number;
  exchanges: Exchange[];
  rounds: Round[];
  capacity: number;
  memory: { base: Memory; end: Memory };
}

export function printRound(rounds: Round[], requests: number): void {
  const { faults, recoveries, leftOpen } = rounds.at(-1)!;
  const names = faults.map(({ name }) => name).join(' + ');
  const times = recoveries.map(Math.round).join(', ');
  console.log(`Round ${rounds.length}: ${names}. Recovered in ${times} ms. ${requests} requests.`);
  if (leftOpen.length > 0) console.log(`Transactions still open: ${leftOpen.length}.`);
}

export function printFigures(figures: Figures): void {
  const { keys, exchanges, rounds, repeats, endings, findings, capacity, memory } = figures;
  const recoveries = rounds.flatMap((round) => round.recoveries).sort((a, b) => a - b);
  const [median, worst] = [recoveries[recoveries.length >> 1], recoveries.at(-1)!].map(Math.round);
  const growth = (part: keyof Memory) =>
    `${part} ${memory.base[part].toFixed(1)} to ${memory.end[part].toFixed(1)}`;

  const rows = {
    Size: `${rounds.length} rounds, ${keys} keys, ${exchanges.length} requests`,
    Faults: tally(rounds.flatMap(({ faults }) => faults.map(({ name }) => name))),
    Rounds: tally(rounds.map((round) => `${countOverlap(round)} at once`)),
    Answers: tally(exchanges.map((each) => each.code ?? (each.isReplay ? 'replay' : each.outcome))),
    Capacity: capacity > 0 ? `${Math.round(capacity)} keys a second when throttled` : '',
    Recovery: `median ${median} ms, worst ${worst} ms`,
    'Memory, MB': `${growth('heap')}, ${growth('external')}`,
    Checkouts: tally(endings),
    'Allowed second effects': tally(repeats.map(({ cause }) => cause)),
    'With a second answer': tally(
      repeats.flatMap((each) => (each.hasSecondAnswer ? each.cause : [])),
    ),
    Findings: list(findings) || 'none',
  };
  for (const [name, text] of Object.entries(rows)) if (text) console.log(`${name}: ${text}`);
}

/** One line for each event of a key, with times in milliseconds from its first request. */
export function printHistory({ id, exchanges }: Operation, evidence: Evidence): void {
  const lines = evidence.lines.get(id) ?? [];
  const from = Math.min(...exchanges.map(({ sentAt }) => sentAt));
  const to = Math.max(lines.at(-1)?.at ?? from, exchanges.find(isFinal)?.endedAt ?? Infinity);
  const spans = [
    ...evidence.faults,
    ...evidence.stalls.map((stall) => ({ name: 'stall', ...stall })),
    ...evidence.exits.map((exit) => ({ name: 'exit', ...exit })),
  ];
  const events = [
    ...spans.filter((span) => overlaps(span, from, to)).map((span) => ({ at: span.from, ...span })),
    ...lines,
    ...exchanges.map(({ endedAt, ...exchange }) => ({ at: endedAt, ...exchange })),
  ];
  const shorten = (name: string, value: unknown) => {
    if (['at', 'from', 'key', 'operation', 'stepKeys'].includes(name)) return undefined;
    return name === 'sentAt' || name === 'to' ? Math.round((value as number) - from) : value;
  };
  for (const event of events.sort((a, b) => a.at - b.at)) {
    console.log(`${Math.round(event.at - from)}`.padStart(8), JSON.stringify(event, shorten));
  }
}

function tally(names: (string | number)[]): string {
  const counts = new Map<string, number>();
  for (const name of names) counts.set(`${name}`, (counts.get(`${name}`) ?? 0) + 1);
  return list(counts);
}

function list(counts: Map<string, number>): string {
  return [...counts]
    .map(([name, count]) => `${name} (${count})`)
    .sort()
    .join(', ');
}
