import { Contender, type Traffic } from './contender.js';
import { contest, type Cost, type Method } from './contest.js';
import type { Setup } from './server/setup.js';
import { mean, meanWithInterval } from './statistics.js';
import { printTable, type Row } from './subject.js';

export interface Setting extends Method {
  readonly adapters: string[];
  readonly stores: string[];
}

type Case = Pick<Setup, 'adapter' | 'store'>;

const PROTECTED: Traffic[] = ['first', 'replay'];
const MAX_CONTROL_ERROR = 0.03;

export function casesOf({ adapters, stores }: Setting): Case[] {
  return adapters.flatMap((adapter) => stores.map((store) => ({ adapter, store })));
}

/** The control is this library again, so its ratio shows the error of the method. */
export async function comparePeer(setting: Setting): Promise<void> {
  const rows: Row[] = [];
  for (const each of casesOf(setting)) {
    const ours: Setup = { ...each, library: 'this' };
    const setups = { ours, control: ours, theirs: { ...each, library: 'peer' } } as const;
    for (const [traffic, costs] of await contest(setups, PROTECTED, setting)) {
      rows.push({
        ...labelsOf(each, traffic),
        'CPU µs': average(costs.ours, 'cpu'),
        'Of that, Redis': average(costs.ours, 'storeCpu'),
        'CPU µs, peer': average(costs.theirs, 'cpu'),
        'Requests/s': Math.round(1e6 / mean(costs.ours.map(({ elapsed }) => elapsed))),
        'Speed by CPU': speed(costs.ours, costs.theirs, 'cpu'),
        'Speed by requests/s': speed(costs.ours, costs.theirs, 'elapsed'),
        Control: controlOf(costs.ours, costs.control),
      });
    }
  }
  printTable('Protected requests, beside the peer', rows);
}

export async function compareUnprotected(setting: Setting): Promise<void> {
  const rows: Row[] = [];
  for (const adapter of setting.adapters) {
    const setups = {
      ours: { adapter, library: 'this', store: 'memory' },
      control: { adapter, library: 'this', store: 'memory' },
      empty: { adapter, library: 'interceptor' },
      bare: { adapter, library: 'none' },
    } as const;
    for (const { ours, control, empty, bare } of (
      await contest(setups, ['unprotected'], setting)
    ).values()) {
      rows.push({
        Adapter: adapter,
        'CPU µs': average(ours, 'cpu'),
        'CPU µs, no interceptor': average(bare, 'cpu'),
        'Speed beside no interceptor': speed(ours, bare, 'cpu'),
        'Speed beside an empty one': speed(ours, empty, 'cpu'),
        Control: controlOf(ours, control),
      });
    }
  }
  printTable('A route that is not protected', rows);
}

/** What protection adds to a request, in Nest and without it. A replay saves the handler, so it may add nothing. */
export async function comparePlain(setting: Setting): Promise<void> {
  const rows: Row[] = [];
  for (const each of casesOf(setting)) {
    const { adapter } = each;
    const setups = {
      nest: { ...each, library: 'this' },
      bareNest: { adapter, library: 'none' },
      plain: { ...each, library: 'this', isPlain: true },
      barePlain: { adapter, library: 'none', isPlain: true },
    } as const;
    for (const [traffic, costs] of await contest(setups, PROTECTED, setting)) {
      rows.push({
        ...labelsOf(each, traffic),
        'CPU µs in Nest': average(costs.nest, 'cpu'),
        'Added in Nest': added(costs.nest, costs.bareNest),
        'CPU µs without': average(costs.plain, 'cpu'),
        'Added without': added(costs.plain, costs.barePlain),
      });
    }
  }
  printTable('With Nest and without', rows);
}

export async function compareSizes(setting: Setting): Promise<void> {
  const bytesEach = async (setup: Setup): Promise<number> => {
    const records = 50_000;
    const contender = await Contender.start(setup, setting.connections);
    const inUse = (): Promise<number> =>
      contender.redis ? contender.redisInfo('used_memory') : contender.read('memory');
    await contender.send('first', 20_000);
    const before = await inUse();
    await contender.send('first', records);
    const bytes = (await inUse()) - before;
    await contender.stop();
    return Math.round(bytes / records);
  };
  const rows: Row[] = [];
  for (const each of casesOf(setting)) {
    rows.push({
      Adapter: each.adapter,
      Store: String(each.store),
      Bytes: await bytesEach({ ...each, library: 'this' }),
      'Bytes, peer': await bytesEach({ ...each, library: 'peer' }),
    });
  }
  printTable('Each record of a 200-byte response', rows);
}

export function labelsOf({ adapter, store }: Case, traffic: Traffic): Row {
  return { Adapter: adapter, Store: String(store), Request: traffic };
}

function average(costs: Cost[], measure: keyof Cost): string {
  return mean(costs.map((cost) => cost[measure])).toFixed(1);
}

/** Each ratio is taken within its launch. */
function ratiosOf(ours: Cost[], theirs: Cost[], measure: keyof Cost): number[] {
  return ours.map((cost, launch) => (theirs[launch]?.[measure] ?? NaN) / cost[measure]);
}

function speed(ours: Cost[], theirs: Cost[], measure: keyof Cost): string {
  return meanWithInterval(ratiosOf(ours, theirs, measure), 2);
}

function controlOf(ours: Cost[], again: Cost[]): string {
  const ratios = ratiosOf(ours, again, 'cpu');
  const isSound = Math.abs(mean(ratios) - 1) <= MAX_CONTROL_ERROR;
  return meanWithInterval(ratios, 2) + (isSound ? '' : ' (too noisy: add launches)');
}

function added(costs: Cost[], bare: Cost[]): string {
  return meanWithInterval(
    costs.map(({ cpu }, launch) => cpu - (bare[launch]?.cpu ?? NaN)),
    1,
  );
}
