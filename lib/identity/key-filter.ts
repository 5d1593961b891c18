import { misuse } from '../errors.js';
import { HEADER_PROCESS, idDigest, readId, type KeyParts } from './keys.js';

interface Wanted {
  readonly tenant?: unknown;
  readonly scope?: unknown;
  readonly process?: string;
  readonly from?: string;
}

export interface KeyFilter {
  /** How each matching store key begins. */
  readonly prefix: string;
  /** A shortened key shows no parts, so it matches only where nothing is asked of it. */
  matches(parts: KeyParts): boolean;
}

/** What is left out of `wanted` matches everything. */
export function keyFilterOf(wanted: Wanted): KeyFilter {
  const tenant = digestOf(wanted, 'tenant');
  const scope = digestOf(wanted, 'scope');
  const process = wanted.from === 'header' ? HEADER_PROCESS : wanted.process;
  return {
    prefix: tenant ? `${tenant}.` : '',
    matches: (parts) =>
      (tenant ?? parts.tenant) === parts.tenant &&
      (scope ?? parts.scope) === parts.scope &&
      (process ?? parts.process) === parts.process,
  };
}

function digestOf(wanted: Wanted, option: 'tenant' | 'scope'): string | undefined {
  if (!(option in wanted)) return undefined;
  const id = wanted[option];
  if (id === false) return idDigest(undefined);
  const text = readId(id)?.text;
  // A missing id must not open everybody's keys.
  if (text !== undefined) return idDigest(text);
  throw misuse(
    `The ${option} is undefined or empty, or is no id. Give an id, or false for the keys that have no ${option}, or leave it out.`,
  );
}
