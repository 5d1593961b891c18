import { findInstance } from '../../core/codecs/instances.js';
import type { Call } from '../../core/engine/call.js';
import type { KeptRecord, ResponseRecord } from '../../core/engine/record.js';
import { refuse } from '../../core/errors.js';
import type { Route } from '../route.js';
import { applyHead, type ResponseAdapter } from './response-adapter.js';

/** A recorded response, or a result that never reached the wire and has yet to be written. */
export type Replay = ResponseRecord | { readonly kind: 'value' | 'error'; readonly value: unknown };

/** Opens a record and marks the response as a replay. A value's status and headers are set too. */
export function prepareReplay(
  { executor, type, style, replayHeader }: Route,
  response: ResponseAdapter,
  call: Call,
  record: KeptRecord,
): Replay {
  let replay: Replay;
  if (record.kind === 'response') {
    replay = record;
  } else {
    const value = executor.values.decode(call, record, record.threw ? undefined : type);
    // Where the handler sends the response, no serializer would hide an instance's fields.
    if (style === 'owns' && findInstance(value, () => true)) throw refuse.resultUnavailable();
    if (record.head) applyHead(response, record.head);
    replay = { kind: record.threw ? 'error' : 'value', value };
  }
  response.setHeader(replayHeader, 'true');
  return replay;
}
