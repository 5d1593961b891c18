import { isFinal, now } from '../history.js';
import type { Stage } from './stage.js';
import type { Traffic } from './traffic.js';

/** The load must be twice the capacity. It aims a little higher. */
export const REQUIRED_FACTOR = 2;
const FACTOR = 2.2;
/** Milliseconds of overload before a round's faults strike, and in all. */
export const LEAD = 1500;
const DURATION = 4000;

const CALIBRATION = { clients: 12, time: 2000 };

/** New keys a second. */
export interface Overload {
  offered: number;
  /** Before the faults struck. */
  served: number;
}

/** How many new keys a second the throttled store can serve, with no fault. */
export function measureCapacity({ link, bandwidth }: Stage, traffic: Traffic): Promise<number> {
  return link.throttled(bandwidth, async () => {
    const [from, bytesBefore] = [now(), link.bytes];
    let served = 0;
    const client = async () => {
      for (; now() - from < CALIBRATION.time; served++) await traffic.start();
    };
    await Promise.all(Array.from({ length: CALIBRATION.clients }, client));
    // Over the time in which the store was busy, so that slow clients cannot make it look weaker.
    return served / ((link.bytes - bytesBefore) / bandwidth);
  });
}

/** Throttles the store, and offers it more than twice its capacity. Retries come on top. */
export async function overload(
  { link, bandwidth }: Stage,
  traffic: Traffic,
  capacity: number,
): Promise<Overload> {
  traffic.isSteady = false;
  const from = now();
  const keys = await link.throttled(bandwidth, () => traffic.flood(capacity * FACTOR, DURATION));
  const seconds = (now() - from) / 1000;
  traffic.isSteady = true;

  // A key's history is complete only once it has its answer, which these had long ago.
  const served = keys.filter(({ exchanges }) =>
    exchanges.some((exchange) => isFinal(exchange) && exchange.endedAt < from + LEAD),
  );
  return { offered: keys.length / seconds, served: served.length / (LEAD / 1000) };
}
