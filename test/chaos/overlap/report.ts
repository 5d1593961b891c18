import { CAUSES, type Repeat } from './causes.js';
import type { Figures } from './figures.js';
import { MEGABYTE } from './memory.js';
import { mostAtOnce, type Round } from './rounds.js';
import { RELEASES, type Release } from './settings.js';
import { printTable, type Row } from './table.js';

const OUTCOMES = {
  '201': '201, first answer',
  replay: '201, replay',
  '409': '409',
  IDEMPOTENCY_RESULT_UNAVAILABLE: '410, result not kept',
  IDEMPOTENCY_OUTCOME_UNKNOWN: '410, outcome unknown',
  '500': '500',
  '503': '503',
  broken: 'Broken connection',
};
const BOTH: Release[] = ['current', 'first'];
/** Milliseconds in which service should be normal again. */
const RECOVERY_GOAL = 2000;

export function reportRound({ faults, recoveries }: Round, number: number, requests: number): void {
  const names = faults
    .map(({ name }) => name)
    .sort()
    .join(' + ');
  const times = recoveries.map(Math.round).join(', ');
  console.log(`Round ${number}: ${names}. Recovered in ${times} ms. ${requests} requests so far.`);
}

/** Prints the tables of docs/reference/faults.md. */
export function report(figures: Figures, title: string, mayRepeat: boolean): void {
  printTable(['Run', title], [...sizeRows(figures), ...loadRows(figures)]);
  printTable(
    ['Finding', title],
    [...figures.findings].map(([name, keys]) => [capitalised(name), keys]),
  );
  if (mayRepeat) printRepeats(figures);
  printTable(
    ['Store', 'Release', 'Recoveries', 'Median, ms', 'Worst, ms', 'Over 2 s', 'Worst came after'],
    BOTH.map((release) => [title, capitalised(release), ...recoveryCells(figures, release)]),
  );
  const { base, peak, end } = figures.memory;
  printTable(
    ['Store', 'Memory, MB', 'Base', 'Peak', 'End'],
    (['heap', 'external'] as const).map((part) => [
      title,
      capitalised(part),
      ...[base, peak, end].map((usage) => rounded(usage[part] / MEGABYTE)),
    ]),
  );
}

function sizeRows({ seconds, rounds, keys, requests, outcomes, crossings }: Figures): Row[] {
  const atOnce = (faults: number) => rounds.filter((round) => mostAtOnce(round) === faults).length;
  const names = new Set([...Object.keys(OUTCOMES).sort(byLabel), ...outcomes.keys()]);
  return [
    ['Minutes', rounded(seconds / 60)],
    ['Rounds', rounds.length],
    ['Rounds with two faults at once', atOnce(2)],
    ['Rounds with three faults at once', atOnce(3)],
    ['Keys', keys],
    ['Requests', requests],
    ...[...names].map((name) => [OUTCOMES[name] ?? name, outcomes.get(name) ?? 0]),
    ["First release's results replayed by the current", crossings.first],
    ["Current release's results replayed by the first", crossings.current],
  ];
}

function loadRows({ rounds, capacity }: Figures): Row[] {
  const overloads = rounds.flatMap(({ overload }) => overload ?? []);
  return [
    ['Rounds with overload', overloads.length],
    ['Capacity when throttled, keys a second', Math.round(capacity)],
    [
      'Offered in overload, lowest',
      Math.round(Math.min(...overloads.map(({ offered }) => offered))),
    ],
    [
      'Served in its first 1.5 s, median',
      Math.round(median(overloads.map(({ served }) => served))),
    ],
  ];
}

function printRepeats({ secondEffects, secondAnswers }: Figures): void {
  const rows = CAUSES.flatMap((cause) =>
    BOTH.flatMap((holder) =>
      BOTH.flatMap((taker): Row[] => {
        const matches = (repeat: Repeat) =>
          repeat.cause === cause && repeat.holder.release === holder && repeat.taker === taker;
        const effects = secondEffects.filter(matches);
        if (effects.length === 0) return [];
        return [
          [
            cause,
            holder,
            taker,
            effects.length,
            secondAnswers.filter(matches).length,
            smallestSets(effects),
          ],
        ];
      }),
    ),
  );
  printTable(
    ['Cause', 'Holder', 'Taker', 'Second effects', 'Second answers', 'Smallest sets of faults'],
    [...rows, ['All', '', '', secondEffects.length, secondAnswers.length, '']],
  );
}

/** The combinations of faults that were enough: those that contain no other. */
function smallestSets(repeats: Repeat[]): string {
  const sets = [...new Map(repeats.map(({ faults }) => [faults.join(' + '), faults]))];
  const isSmallest = (faults: string[]) =>
    !sets.some(
      ([, other]) => other.length < faults.length && other.every((name) => faults.includes(name)),
    );
  return sets
    .filter(([, faults]) => isSmallest(faults))
    .map(([name]) => name)
    .sort()
    .join('; ');
}

function recoveryCells({ rounds }: Figures, release: Release): Row {
  const recoveries = rounds
    .flatMap(({ recoveries, faults }) =>
      recoveries
        .filter((_, instance) => RELEASES[instance] === release)
        .map((time) => ({ time, faults })),
    )
    .sort((a, b) => b.time - a.time);
  const times = recoveries.map(({ time }) => Math.round(time));
  const worstAfter = recoveries[0].faults.map(({ name }) => name).sort();
  const slow = times.filter((time) => time > RECOVERY_GOAL);
  return [times.length, Math.round(median(times)), times[0], slow.length, worstAfter.join(' + ')];
}

function median(values: number[]): number {
  const sorted = values.toSorted((a, b) => a - b);
  const middle = (sorted.length - 1) / 2;
  return (sorted[Math.floor(middle)] + sorted[Math.ceil(middle)]) / 2;
}

const byLabel = (a: string, b: string) => OUTCOMES[a].localeCompare(OUTCOMES[b]);
const rounded = (value: number) => Math.round(value * 10) / 10;
const capitalised = (text: string) => text[0].toUpperCase() + text.slice(1);
