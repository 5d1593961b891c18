// README.md in this folder describes the arguments.
import { execFile } from 'node:child_process';
import { parseArgs, promisify } from 'node:util';
import { runCampaign, type Plan } from './campaign.js';
import { now } from './history.js';
import { printFigures, printHistory } from './report.js';
import { SELF_CHECKS } from './self-checks.js';
import { WORKLOADS } from './workloads.js';

/** For each campaign. */
const TIME_LIMIT = 45 * 60_000;
/** Each with the faults that it leaves to the other, which saves a round. */
const SHORT_WORKLOADS: Record<string, string[]> = {
  redis: [],
  postgres: ['overload', 'slow readers'],
};

const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: {
    short: { type: 'boolean', default: false },
    seed: { type: 'string', default: '1' },
    size: { type: 'string', default: '0' },
    keys: { type: 'string', default: '0' },
    rounds: { type: 'string' },
    only: { type: 'string', multiple: true },
    without: { type: 'string' },
  },
});

function assertKnown(what: string, names: string[], known: string[]): void {
  const unknown = names.find((name) => !known.includes(name));
  if (unknown !== undefined) {
    throw new Error(`"${unknown}" is not a ${what}. Write one of: ${known.join(', ')}.`);
  }
}

function readCount(option: 'size' | 'keys' | 'rounds', otherwise = 0): number {
  const text = values[option] ?? `${otherwise}`;
  if (!/^\d+$/.test(text)) throw new Error(`Write --${option} and a whole number.`);
  return Number(text);
}

function plan(workload: string, without?: string): Plan {
  const { seed, short, only } = values;
  const { faults, rounds } = WORKLOADS[workload];
  assertKnown(`fault of ${workload}`, only ?? [], faults);
  const selfCheck = without ? SELF_CHECKS[without] : undefined;
  return {
    workload,
    seed,
    without,
    faults: only ? faults.filter((name) => only.includes(name)) : (selfCheck?.faults ?? faults),
    rounds: readCount('rounds', short || selfCheck ? 0 : rounds),
    size: readCount('size'),
    keys: readCount('keys'),
    tempo: selfCheck?.tempo ?? (short || selfCheck ? 'short' : 'full'),
  };
}

function planSelfCheck(name: string): Plan[] {
  assertKnown('safeguard', [name], Object.keys(SELF_CHECKS));
  const { workloads } = SELF_CHECKS[name];
  assertKnown(`workload for --without ${name}`, positionals, workloads);
  return (positionals.length > 0 ? positionals : workloads).map((each) => plan(each, name));
}

function planAll(): Plan[] {
  assertKnown('workload', positionals, Object.keys(WORKLOADS));
  if (values.without) return planSelfCheck(values.without);
  if (positionals.length > 0) return positionals.map((workload) => plan(workload));
  if (values.short) {
    return Object.entries(SHORT_WORKLOADS).map(([workload, skipped]) => {
      const whole = plan(workload);
      return {
        ...whole,
        faults: whole.faults.filter((name) => values.only ?? !skipped.includes(name)),
      };
    });
  }
  const workloads = Object.keys(WORKLOADS).map((workload) => plan(workload));
  return [...workloads, ...Object.keys(SELF_CHECKS).flatMap(planSelfCheck)];
}

/** In a process of its own, since each workload ends by stopping every program that this one has started. */
async function tryManualClient(): Promise<string> {
  try {
    const script = 'build/test/chaos/manual-client.js';
    return `Passed: ${(await promisify(execFile)(process.execPath, [script])).stdout.trim()}`;
  } catch (error) {
    process.exitCode = 1;
    return `FAILED: the manual's client\n${String(error)}`;
  }
}

const limit = setTimeout(() => {
  console.error('The campaign ran out of time.');
  process.exit(1);
}, TIME_LIMIT).unref();

const results: string[] = [];
const plans = planAll();
const manualClient = positionals.length === 0 && !values.without ? tryManualClient() : undefined;
for (const each of plans) {
  const title = each.without ? `${each.workload} without ${each.without}` : each.workload;
  const expected = each.without && SELF_CHECKS[each.without].finding;
  const startedAt = now();
  limit.refresh();
  console.log(`\n=== ${title}${expected ? `, which must show "${expected}"` : ''}`);

  const figures = await runCampaign(each);
  printFigures(figures);
  const hasPassed = expected ? figures.findings.has(expected) : figures.findings.size === 0;
  const seconds = Math.round((now() - startedAt) / 1000);
  results.push(`${hasPassed ? 'Passed' : 'FAILED'}: ${title}, in ${seconds} s`);
  if (hasPassed) continue;

  process.exitCode = 1;
  for (const [finding, operation] of figures.examples) {
    console.log(`\n${operation.id}: ${finding}`);
    printHistory(operation, figures.evidence);
  }
}
if (manualClient) results.push(await manualClient);
console.log(`\n${results.join('\n')}`);
