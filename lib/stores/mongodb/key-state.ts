import type { Claim, ClaimResult, StoreEntry } from '../../engine/store.js';
import { commitId, type Commit } from './commits.js';
import type { KeyDocument } from './keys.js';

/** What the two collections together say of a key. */
export interface KeyState {
  readonly document?: KeyDocument;
  /** Absent if the key is, though its document may still be there. */
  readonly entry?: StoreEntry;
  /** The id of a record that a transaction has written, and has not been seen to commit. */
  readonly awaitedCommit?: string;
}

export function stateOf(document: KeyDocument, commit: Commit | undefined): KeyState {
  const isAwaited = document.joined && !commit;
  return {
    document,
    entry: entryOf(document, commit),
    awaitedCommit: isAwaited ? commitId(document._id, document.token) : undefined,
  };
}

function entryOf(document: KeyDocument, commit: Commit | undefined): StoreEntry | undefined {
  const { fingerprint } = document;
  const { record, expired } = commit ?? document;
  if (expired) return undefined;
  if (record) return { state: 'completed', fingerprint, record };
  const state = unfinishedStateOf(document);
  return state && { state, fingerprint };
}

/** The state of a key that has no record. A transactional step has none until it commits. */
export function unfinishedStateOf({
  claimed,
  lapsed,
}: Pick<KeyDocument, 'claimed' | 'lapsed'>): 'running' | 'abandoned' | undefined {
  if (!claimed) return undefined;
  return lapsed ? 'abandoned' : 'running';
}

export function isHeldBy(
  document: KeyDocument | undefined,
  { token }: Claim,
): document is KeyDocument {
  return document?.token.toString() === token;
}

/** The answer to a claim, or nothing if the claim may try to take the key. */
export function answerTo(claim: Claim, { document, entry }: KeyState): ClaimResult | undefined {
  if (!entry || entry.state === 'completed') return entry;
  if (isHeldBy(document, claim)) return { state: 'acquired', takeover: document.takeover };
  const isOpen =
    entry.state === 'abandoned' && claim.mayTakeOver && entry.fingerprint === claim.fingerprint;
  return isOpen ? undefined : entry;
}
