import { findInstance } from '../../codecs/instances.js';
import type { Call } from '../../engine/call.js';
import type { Head, KeptRecord, ResponseRecord } from '../../engine/record.js';
import { refuse } from '../../errors.js';
import type { Route } from '../route.js';
import { applyHead, type ResponseAdapter } from './response-adapter.js';

/** A result that never reached the wire, and has yet to be written. */
export interface ValueReplay {
  readonly kind: 'value' | 'error';
  readonly head?: Head;
  readonly value: unknown;
}

export type HttpReplay = ResponseRecord | ValueReplay;

export function openReplay(
  { values, type, style }: Route,
  call: Call,
  record: KeptRecord,
): HttpReplay {
  if (record.kind === 'response') return record;
  const value = values.decode(call, record, record.threw ? undefined : type);
  // Where the handler sends the response, no serializer would hide an instance's fields.
  if (style === 'manualResponse' && findInstance(value, () => true))
    throw refuse.resultUnavailable();
  return { kind: record.threw ? 'error' : 'value', head: record.head, value };
}

/** Marks the response as a replay. A value's status and headers are set too. */
export function markReplay(
  response: ResponseAdapter,
  replay: HttpReplay,
  replayHeader: string,
): void {
  if (replay.kind !== 'response' && replay.head) applyHead(response, replay.head);
  response.setHeader(replayHeader, 'true');
}
