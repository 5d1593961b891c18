// One workload from start to verdict: warm up, play rounds of faults, send every key again, and check.
import { setTimeout as sleep } from 'node:timers/promises';
import { FakeProvider } from '../../sample/payments/fake-provider.js';
import { stopPrograms, until } from '../support/servers/process.js';
import { check } from './checker.js';
import type { FaultName, System } from './faults.js';
import { append, now, type Evidence, type Fault } from './history.js';
import { Instances, INSTANCES, LONG_LIVED } from './instances.js';
import { INTRODUCTION, readJournals, watchStalls } from './journal.js';
import { hasReturned, waitForMemory } from './memory.js';
import { Network } from './network.js';
import { printRound, type Figures } from './report.js';
import { countLeaks, countOverlap, deal, findLeftOpen, playRound, type Round } from './rounds.js';
import { SELF_CHECKS } from './self-checks.js';
import { Traffic, USERS } from './traffic.js';
import { WORKLOADS } from './workloads.js';

export interface Plan {
  workload: string;
  seed: string;
  /** Each strikes at least once. */
  faults: FaultName[];
  /** The least numbers of rounds, of requests and of keys. */
  rounds: number;
  size: number;
  keys: number;
  tempo: keyof typeof TEMPO;
  /** The name of a self-check. */
  without?: string;
}

/** Milliseconds. The `calms` before the rounds take turns, and the long one outlasts a takeover delay. */
const TEMPO = {
  full: { clientShare: 1, warmUp: 4000, calms: [500, 500, 500, 8000], faultLength: [1200, 4200] },
  short: { clientShare: 1 / 3, warmUp: 1000, calms: [200], faultLength: [1600, 2200] },
};
/** Timing is real, so a self-check may need several rounds to show its harm. */
const SELF_CHECK_TRIES = 12;

export async function runCampaign(plan: Plan): Promise<Figures> {
  const { seed, without } = plan;
  const workload = WORKLOADS[plan.workload];
  const backend = await (await workload.server()).start(without);
  const network = new Network(backend.url);
  // It runs in this process, so that its charges outlive the apps.
  const provider = Object.assign(new FakeProvider(), { latency: 20 });
  const providerUrl = await provider.listen();
  // So do the proxies, so to the apps a stall of this process is a store freeze.
  const stalls: Fault[] = [];
  const watcher = watchStalls((from, to) => stalls.push({ name: 'busy machine', from, to }));

  try {
    const settings = { workload: plan.workload, seed, without, providerUrl };
    const instances = await Instances.start(settings, network);
    const clients = Math.round(workload.clients * TEMPO[plan.tempo].clientShare);
    const traffic = new Traffic(instances, { ...workload, clients }, seed);
    return await play(plan, { backend, network, instances, traffic }, provider, stalls);
  } finally {
    clearInterval(watcher);
    network.close();
    backend.close?.();
    provider.onApplicationShutdown();
    await stopPrograms();
  }
}

async function play(plan: Plan, system: System, provider: FakeProvider, stalls: Fault[]) {
  const { backend, instances, traffic } = system;
  const { lease, undoAfter = 0, isOneAtATime } = WORKLOADS[plan.workload];
  const { calms, faultLength } = TEMPO[plan.tempo];
  const { ledger } = backend;
  const capacity = await warmUp(plan, system);
  const base = await instances.readMemory();
  const hands = deal(plan.seed, plan.faults, isOneAtATime ? 1 : 3);
  const rounds: Round[] = [];

  const needsRound = () =>
    rounds.length < plan.rounds ||
    traffic.operations.length < plan.keys ||
    // Each key is sent once more at the end.
    traffic.counts.requests + traffic.operations.length < plan.size ||
    plan.faults.some((name) => !rounds.some(({ faults }) => faults.some((f) => f.name === name)));

  async function playRounds(): Promise<void> {
    do {
      await sleep(calms[rounds.length % calms.length]);
      const seed = `${plan.seed} ${rounds.length}`;
      rounds.push(await playRound({ ...system, capacity }, hands.next().value, seed, faultLength));
      printRound(rounds, traffic.counts.requests);
    } while (needsRound());
  }

  async function gatherEvidence(): Promise<Evidence> {
    const notes = await readJournals(instances.journals);
    const faults = rounds.flatMap(({ faults, recoveredAt }) =>
      faults.map((fault) => ({ ...fault, to: recoveredAt })),
    );
    const refunds = groupBy([...provider.refunds.values()], 'charge');
    const charges = [...provider.charges.values()].map((charge) => ({
      ...charge,
      refunds: refunds.get(charge.id)?.length ?? 0,
    }));
    return {
      ...notes,
      lease,
      orphanLifetime: ledger?.orphanLifetime,
      stalls: [...notes.stalls, ...instances.pauses],
      exits: instances.exits,
      faults: [...faults, ...stalls],
      checkouts: ledger && {
        undoAfter,
        orders: groupBy(await ledger.read(), 'customer'),
        charges: groupBy(charges, 'customer'),
      },
    };
  }

  for (let tries = 1; ; tries++) {
    await traffic.runDuring(playRounds());
    await traffic.sendAllAgain();
    traffic.closeConnections();
    for (const instance of INSTANCES) instances.assertAlive(instance);
    const isDrained = !ledger || (await instances.drainFollowUps());
    const leaks = countLeaks(rounds, await findLeftOpen(backend), backend);
    const end = await waitForMemory(base, () => instances.readMemory());

    const verdict = check(traffic.operations, await gatherEvidence());
    const { findings } = verdict;
    const shouldOverlap = !isOneAtATime && plan.faults.length > 2;
    if (!isDrained) findings.set('follow-ups left', 1);
    if (leaks > 0) findings.set('transaction left open', leaks);
    if (!hasReturned(base, end)) findings.set('memory not returned', 1);
    if (shouldOverlap && rounds.every((round) => countOverlap(round) < 2)) {
      findings.set('no faults overlapped', 1);
    }
    const exchanges = traffic.operations.flatMap(({ exchanges }) => exchanges);
    const successes = exchanges.filter(({ outcome }) => outcome === 201).length;
    if (plan.size > 0 && successes <= exchanges.length / 2) {
      findings.set('most requests turned away', 1);
    }

    const isAwaitingHarm = plan.without && !findings.has(SELF_CHECKS[plan.without].finding);
    if (isAwaitingHarm && tries < SELF_CHECK_TRIES) continue;
    const keys = traffic.operations.length;
    return { ...verdict, keys, exchanges, rounds, capacity, memory: { base, end } };
  }
}

/** Returns how many new keys a second the store can serve while it is throttled. */
async function warmUp(plan: Plan, { backend, network, instances, traffic }: System) {
  for (const user of USERS) {
    await until('a first answer', () => instances.serves(LONG_LIVED, INTRODUCTION + user, user));
  }
  await traffic.runDuring(sleep(TEMPO[plan.tempo].warmUp), 0);
  if (!plan.faults.includes('overload')) return 0;

  // From bytes, not from time, so that a busy machine cannot make the store look weaker.
  const [from, bytesBefore] = [now(), network.bytes];
  let keys = 0;
  const client = async () => {
    for (; now() - from < 500; keys++) await traffic.startKey();
  };
  await Promise.all(Array.from({ length: 12 }, client));
  return (backend.bandwidth! * keys) / (network.bytes - bytesBefore);
}

function groupBy<Field extends string, T extends Record<Field, string>>(
  items: T[],
  field: Field,
): Map<string, T[]> {
  const groups = new Map<string, T[]>();
  for (const item of items) append(groups, item[field], item);
  return groups;
}
